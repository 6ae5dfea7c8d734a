"""Writes a small synthetic `--data-dir`, with rows in each benchmark's schema, and harness task files."""

import yaml

from helpers import write_rows

PAIRS = [("cat", "purrs"), ("dog", "barks"), ("owl", "hoots"), ("cow", "moos")]
ANIMALS, SOUNDS = (list(words) for words in zip(*PAIRS, strict=True))


def _make_rows(index, animal, sound):
    """Return one row for each benchmark file, by the file's path without its suffix."""
    question = f"who {sound}"
    endings = [f"often {choice}." for choice in SOUNDS]
    return {
        "gsm8k/test": {"question": f"{index} + 1?", "answer": f"{index} and 1\n#### {index + 1}"},
        "gsm8k/train": {"question": f"{index} + 2?", "answer": f"{index} and 2\n#### {index + 2}"},
        "hellaswag/validation": {"query": f"The {animal}", "choices": endings, "gold": index},
        "humaneval/HumanEval": {
            "prompt": f"def {animal}():\n",
            "canonical_solution": f"    return {index}\n",
            "test": f"def check(f):\n    assert f() == {index}\n",
            "entry_point": animal,
        },
        "nq_open/dev": {"question": question, "answer": [animal]},
        "openbookqa/test": {
            "question_stem": f"The {animal} often",
            "choices": {"text": SOUNDS, "label": list("ABCD")},
            "answerKey": "ABCD"[index],
        },
        "boolq/validation": {"passage": f"The {animal} {sound}.", "question": "a cat", "answer": index == 0},
        "triviaqa/subset_4": {"context": f"Question: {question}?\nAnswer:", "answer": animal, "aliases": ["it"]},
        "winogrande/validation": {
            "sentence": f"The _ often {sound}.",
            "option1": animal,
            "option2": ANIMALS[index - 1],
            "answer": "1",
        },
    }


def write_benchmarks(directory, subjects=()):
    """Write four rows per benchmark file, and one row per MMLU split and subject, and return `directory`."""
    examples = [_make_rows(index, *pair) for index, pair in enumerate(PAIRS)]
    for name in examples[0]:
        write_rows(directory / f"{name}.jsonl", [example[name] for example in examples])
    for split, index in ("test", 0), ("dev", 1):
        row = {"question": f"Who {SOUNDS[index]}?", "choices": ANIMALS, "answer": index}
        write_rows(directory / f"mmlu/{split}.jsonl", [row | {"subject": subject} for subject in subjects])
    return directory


def write_task(directory, name, rows, **fields):
    """Write a harness task whose test split is `rows`, and return the path of its YAML file."""
    # `datasets.load_dataset` would be slower, and would contact the hub.
    loader_source = (
        "from datasets import Dataset\n\n\ndef load(rows, **_):\n    return {'test': Dataset.from_list(rows)}\n"
    )
    (directory / "task_rows.py").write_text(loader_source)
    config = {"task": name, "test_split": "test", "fewshot_split": "test", "dataset_kwargs": {"rows": rows}} | fields
    (directory / f"{name}.yaml").write_text(yaml.safe_dump(config) + "custom_dataset: !function task_rows.load\n")
    return directory / f"{name}.yaml"
