"""`dsv4 bench serve`: the vLLM engine with the plugin off and on. Only `engine` and `worker` import vLLM."""
