"""`ledom serve`: OpenAI's completions API in reading order, and a rerank endpoint for Reverse Reward.

`app` checks access and maps errors, `schemas` validates a request, `completions` and `rerank` turn it into jobs, and
`model_thread` runs those on the engine.
"""
