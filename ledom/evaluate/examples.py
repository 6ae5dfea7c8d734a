"""Converts a task's rows to the question, steps and answer from which a reverse model's prompts are built."""

from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

from jinja2 import StrictUndefined, Template, TemplateError
from jinja2.sandbox import SandboxedEnvironment
from lm_eval.api.utils import maybe_delimit

from ledom.errors import InputError
from ledom.evaluate.registry import PromptTemplates
from ledom.utils.rows import Row


@dataclass(frozen=True)
class FewShotExample:
    """A few-shot example, or the example under evaluation, in reading order."""

    question: str
    answer: str
    steps: str | None = None  # the chain of thought


class _DocFormat(NamedTuple):
    """The fields of the harness's `fewshot_cfg` that format few-shot examples. None selects the task's own format."""

    doc_to_text: Any = None
    doc_to_target: Any = None
    doc_to_choice: Any = None


_DEFAULT_DOC_FORMAT = _DocFormat()


def build_choice_example(
    task: Any, templates: PromptTemplates, row: Row, choice_index: int, doc_format: Any = _DEFAULT_DOC_FORMAT
) -> FewShotExample:
    """Return `row` as an example whose answer is the choice at `choice_index`."""
    choices = task.doc_to_choice(row, doc_format.doc_to_choice)
    if templates.choices is not None:
        if len(templates.choices) != len(choices):
            raise InputError(
                f"{task.config.task} has {len(choices)} choices, but its template has {len(templates.choices)}"
            )
        question = _render_question(task, templates, row, doc_format)
        return FewShotExample(question, render_prompt_template(templates.choices[choice_index], row))
    if task.multiple_input:  # the choices are questions that share one answer
        return FewShotExample(_add_row_context(task, row, choices[choice_index]), task.doc_to_target(row))
    return FewShotExample(_render_question(task, templates, row, doc_format), choices[choice_index])


def build_solved_example(
    task: Any, templates: PromptTemplates, row: Row, doc_format: Any = _DEFAULT_DOC_FORMAT
) -> FewShotExample:
    """Return `row` as an example with its reference answer."""
    target = task.doc_to_text(row) if task.multiple_input else task.doc_to_target(row, doc_format.doc_to_target)
    target = target[0] if isinstance(target, list) else target
    if task.config.doc_to_choice is not None:
        choices = task.doc_to_choice(row, doc_format.doc_to_choice)
        if isinstance(target, int) or target in choices:
            choice_index = target if isinstance(target, int) else choices.index(target)
            return build_choice_example(task, templates, row, choice_index, doc_format)
    answer = str(target) if templates.answer is None else render_prompt_template(templates.answer, row)
    question = _render_question(task, templates, row, doc_format)
    return FewShotExample(question, answer, templates.steps and render_prompt_template(templates.steps, row))


def has_row_description(task: Any) -> bool:
    """Return whether the task's description is a field or a template, and so may hold a part of the question."""
    description = task.config.description or ""
    return description in task.features or "{{" in description or "{%" in description


def render_prompt_template(template: str, values: Row) -> str:
    """Render a Jinja template in a sandbox. Raises `InputError` for invalid syntax or an undefined variable."""
    try:
        return _compile_template(template).render(values)
    except TemplateError as error:
        raise InputError(f"cannot render the template {template!r}: {error}") from None


def _render_question(task: Any, templates: PromptTemplates, row: Row, doc_format: Any) -> str:
    if templates.question is None:
        return _add_row_context(task, row, str(task.doc_to_text(row, doc_format.doc_to_text)))
    return render_prompt_template(templates.question, row)


def _add_row_context(task: Any, row: Row, question: str) -> str:
    """Add the rest of the row's text in the harness's prompt: a description that depends on it, and `gen_prefix`."""
    description = task.resolve_field(row, task.config.description) if has_row_description(task) else ""
    return maybe_delimit(description + question, task.doc_to_prefix(row), task.config.target_delimiter)


@cache
def _compile_template(template: str) -> Template:
    return SandboxedEnvironment(undefined=StrictUndefined, keep_trailing_newline=True).from_string(template)
