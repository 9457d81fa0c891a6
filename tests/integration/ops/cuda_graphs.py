import torch


def capture_graph(function):
    """Return a CUDA graph of `function()`, and the result that each replay overwrites."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function()
    return graph, result
