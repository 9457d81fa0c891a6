"""The mainloop for 64 query rows that MLA and `sparse.m64` share."""
