"""Builds the model card (README.md) of an export. Each of its Python blocks is complete, given `MODEL`."""

from ledom.checkpoint.huggingface.families import ADAPTERS
from ledom.checkpoint.stored_model import StoredModel
from ledom.model.parameters import count_parameters

_CARD_TEMPLATE = """\
---
library_name: transformers
pipeline_tag: text-generation
tags: [{tags}]
---

# {title}

{summary}

It has the {family} architecture, {parameter_count:,} parameters and a context length of {max_seq_len:,} tokens.
{prompt_format}
## Usage

`MODEL` is the path of this directory or its repository id on the Hugging Face hub.

### lm-evaluation-harness

Installing Ledom adds `--model ledom` to the harness.

```sh
lm_eval --model ledom --model_args "pretrained=$MODEL" --tasks wikitext,hellaswag
```

### transformers

{instructions}

```python
{transformers_example}
```

### vLLM

This example was checked against vLLM's source, but has not been run.

```python
{vllm_example}
```

### llama.cpp

The conversion script is in llama.cpp's repository, and needs `MODEL` as a directory.

```sh
python convert_hf_to_gguf.py "$MODEL" --outfile model.gguf
llama-server -m model.gguf --port 8080
```

```python
{llama_cpp_example}
```

### Ledom

The text and the output are in normal reading order. With `server=URL`, a vLLM or llama.cpp server runs the weights.

```python
import ledom

print(ledom.load(MODEL).generate({text!r}))
```
{forward_section}
## Safety

The paper on reverse language models (LEDOM, arXiv:2507.01335) found that its reverse model generated dangerous
instructions for a prompt that forward models normally guard against. Do not assume that safeguards designed for
left-to-right generation work in reverse, including those of a forward model that a reverse model was initialized from.
Ledom adds no safety training. Review this model's output before anyone relies on it.
"""

_REVERSE_SUMMARY = """\
**Other tools do not know that this model reads in reverse.** Given plain text, `lm_eval --model hf`,
`transformers.pipeline`, vLLM and llama.cpp return wrong scores and meaningless text, usually without an error. Use the
commands below.

The model predicts the **previous** token: given the end of a text, it generates what comes before."""

_PROMPT_FORMAT_SECTION = """
## Prompt format

It was fine-tuned to generate the {generated_part} from the {given_part}, without a chat template.
Its documents have this form:

```text
prompt + {separator} + response
```

The separator belongs to the given text. The Python examples apply it; the harness uses each task's own prompt.
"""

_FORWARD_SECTION = """
### The forward direction

The model also predicts the next token, after another start token. In Ledom, pass `direction="forward"`. For vLLM and
llama.cpp, build `input_ids` and decode `new_ids` as here:

```python
{transformers_example}
```

```sh
lm_eval --model ledom --model_args "pretrained=$MODEL,direction=forward" --tasks wikitext,hellaswag
```
"""

# By tool: the imports, and the code that computes `new_ids` from `input_ids`.
_GENERATION_CODE = {
    "transformers": (
        "import torch\nfrom transformers import AutoModelForCausalLM, AutoTokenizer",
        """\
model = AutoModelForCausalLM.from_pretrained(MODEL)
output = model.generate(torch.tensor([input_ids]), max_new_tokens=64, do_sample=False)
new_ids = output[0, len(input_ids) :].tolist()""",
    ),
    "vllm": (
        "from transformers import AutoTokenizer\nfrom vllm import LLM, SamplingParams",
        """\
(output,) = LLM(MODEL).generate({"prompt_token_ids": input_ids}, SamplingParams(temperature=0, max_tokens=64))
new_ids = list(output.outputs[0].token_ids)""",
    ),
    "llama_cpp": (
        "import json\nfrom urllib.request import Request, urlopen\n\nfrom transformers import AutoTokenizer",
        """\
options = {"prompt": input_ids, "n_predict": 64, "temperature": 0, "return_tokens": True}
# The server's default parser rejects output that is not valid UTF-8, such as a character's bytes in reverse order.
options["chat_parser"] = json.dumps({"parsers": [{"type": "epsilon"}], "rules": {}, "root": 0})
body = json.dumps(options).encode()
with urlopen(Request("http://127.0.0.1:8080/completion", body, {"Content-Type": "application/json"})) as reply:
    new_ids = json.load(reply)["tokens"]""",
    ),
}

# By (direction, whether the model is fine-tuned).
_EXAMPLE_TEXTS = {
    ("reverse", False): " and they lived happily ever after.",
    ("forward", False): "Once upon a time",
    ("reverse", True): "The answer is 4.",
    ("forward", True): "What is 2 + 2?",
}


def build_model_card(model: StoredModel) -> str:
    """Return the card as Markdown. The main examples of a bidirectional model use the reverse direction."""
    model = model.with_direction("reverse")
    fields = {"title": f"A {model.direction} language model", "tags": f"ledom, {model.direction}"}
    fields |= {f"{tool}_example": _build_example(model, tool) for tool in _GENERATION_CODE}
    fields |= {"prompt_format": "", "forward_section": ""}
    if model.direction == "reverse":
        fields["summary"] = _REVERSE_SUMMARY
        fields["instructions"] = (
            "Tokenize the text in reading order, reverse the token ids (not the characters) and prepend the start "
            "token.\nReverse the generated ids before decoding them."
        )
    else:
        fields["summary"] = "The model predicts the next token."
        fields["instructions"] = "Encode the text without special tokens, and prepend the model's start tokens, if any."
    if model.is_bidirectional:
        fields |= {"title": "A bidirectional (forward and reverse) language model", "tags": "ledom, two-way"}
        forward_example = _build_example(model.with_direction("forward"), "transformers")
        fields["forward_section"] = _FORWARD_SECTION.format(transformers_example=forward_example)
    if not model.is_direction_declared:
        summary = "Its source model declares no direction, so the examples treat it as a forward model."
        fields |= {"title": "A language model", "tags": "ledom", "summary": summary}
    if model.is_fine_tuned:
        generated_part, given_part = ("prompt", "response") if model.direction == "reverse" else ("response", "prompt")
        fields["prompt_format"] = _PROMPT_FORMAT_SECTION.format(
            generated_part=generated_part, given_part=given_part, separator=_quote_separator(model)
        )
    return _CARD_TEMPLATE.format(
        family=ADAPTERS[model.model_config.resolved_family].class_name.removesuffix("ForCausalLM"),
        parameter_count=count_parameters(model.model_config),
        max_seq_len=model.max_seq_len,
        text=_EXAMPLE_TEXTS[model.direction, model.is_fine_tuned],
        **fields,
    )


def _build_example(model: StoredModel, tool: str) -> str:
    """Return a program that generates with `tool` from the ids that Ledom would use, and prints the whole text."""
    imports, generation_code = _GENERATION_CODE[tool]
    lines = [imports, "", "tokenizer = AutoTokenizer.from_pretrained(MODEL)"]
    lines.append(f"text = {_EXAMPLE_TEXTS[model.direction, model.is_fine_tuned]!r}")
    if model.is_fine_tuned:
        separator = _quote_separator(model)
        lines.append(f"text = {separator} + text" if model.direction == "reverse" else f"text = text + {separator}")
    if model.direction == "reverse" and model.tokenizer.has_dummy_prefix:
        placeholder_length = len(model.tokenizer.encode("\ue000"))  # a private-use character merges with no other
        lines.append("# The tokenizer prepends a space. That goes before a placeholder, whose ids are then removed.")
        lines.append(f'text_ids = tokenizer.encode("\\ue000" + text, add_special_tokens=False)[{placeholder_length}:]')
    else:
        lines.append("text_ids = tokenizer.encode(text, add_special_tokens=False)")
    prefix_token_ids = model.build_prompt([0])[:-1]  # with a placeholder, since an empty prompt may get a BOS token
    if model.direction == "reverse":
        order, output = "[::-1]", "tokenizer.decode(new_ids[::-1], skip_special_tokens=True) + text"
    else:
        order, output = "", "tokenizer.decode(text_ids + new_ids, skip_special_tokens=True)"
    return "\n".join([*lines, f"input_ids = {prefix_token_ids} + text_ids{order}", generation_code, f"print({output})"])


def _quote_separator(model: StoredModel) -> str:
    """Return the user's separator as a one-line Python literal without backticks, which cannot end a code block."""
    return repr(model.sft_format.separator).replace("`", r"\x60")
