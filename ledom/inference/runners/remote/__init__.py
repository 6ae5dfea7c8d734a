"""A `ModelRunner` whose weights run on a vLLM, SGLang or llama.cpp server."""
