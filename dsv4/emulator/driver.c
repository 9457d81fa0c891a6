/* Stubs the CUDA calls of the host code that the DSL generates, and passes each launch to Python. */
#include <string.h>

void (*on_launch)(const void *config, const char *kernel, void **parameters);
int (*on_device_attribute)(int attribute);
void (*on_kernel_attribute)(const char *kernel, int attribute, int value);

int _cudaLibraryLoadData(void **library, void *code) { *library = code; return 0; }
int _cudaLibraryGetKernel(const char **kernel, void *library, const char *name) { *kernel = strdup(name); return 0; }
int _cudaGetDevice(int *device) { *device = 0; return 0; }
int _cudaGetDeviceCount(int *count) { *count = 1; return 0; }
int _cudaSetDevice(int device) { return 0; }
int _cuKernelGetAttribute(int *value, int attribute, const char *kernel, int device) { *value = 0; return 0; }

int _cudaDeviceGetAttribute(int *value, int attribute, int device) {
    *value = on_device_attribute(attribute);
    return *value < 0;
}

int _cudaFuncSetAttribute(const char *kernel, int attribute, int value) {
    on_kernel_attribute(kernel, attribute, value);
    return 0;
}

int _cudaKernelSetAttributeForDevice(const char *kernel, int attribute, int value, int device) {
    return _cudaFuncSetAttribute(kernel, attribute, value);
}

int _cudaLaunchKernelEx(const void *config, const char *kernel, void **parameters) {
    on_launch(config, kernel, parameters);
    return 0;
}

int cuda_dialect_init_library_once(void **library, int (*init)(void **), int (*load)(void **, int), void *unused) {
    if (*library) return 0;
    int error = init(library);
    return error ? error : load(library, 0);
}

void cuda_dialect_unload_library_once(void *library) {}

void TVMFFIErrorSetRaisedFromCStr(const char *kind, const char *message) __attribute__((weak));

void CuteDSLRT_TVMFFISetRaisedCudaError(void) {
    TVMFFIErrorSetRaisedFromCStr("RuntimeError", "the kernel's host code failed to launch on the emulated device");
}

void CuteDSLRT_TVMFFISetRaisedCudaLaunchError(void) { CuteDSLRT_TVMFFISetRaisedCudaError(); }
