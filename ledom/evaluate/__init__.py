"""Few-shot benchmarks through lm-evaluation-harness, with the prompts that a reverse model needs.

`tasks` loads the harness's tasks, `harness` adapts a `LanguageModel` to its `LM` interface, and `run` collects results.
`plugin` offers the same adapters to the harness's own command line, and `registration` makes that find them.
"""
