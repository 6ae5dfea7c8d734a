"""Defines the config of a trial (one model, trained once) and the options of a sweep.

The defaults are those of Wang and Sun (arXiv 2504.01928). Each experiment's sweep.yaml overrides them.
"""

from pkgutil import iter_modules
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from ledom.config.defaults import ExplicitPrecision
from ledom.config.schema import BaseConfig, ExpandedPath, HalfOpenUnitInterval, UnitInterval
from ledom.lab import designs

DESIGNS = sorted({module.name for module in iter_modules(designs.__path__)} - {"base"})
MAX_FACTS = 50_000_000


def _validate_design(name: str) -> str:
    if name not in DESIGNS:
        raise ValueError(f"{name} is not one of {', '.join(DESIGNS)}")
    return name


def _wrap_in_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


class TrialConfig(BaseConfig):
    """The training settings that all three experiments share."""

    seed: int = Field(default=0, ge=0, lt=2**32)
    """Seed of the facts, the names, the initial weights and the batch order."""
    steps: PositiveInt = 3_000_000
    """Number of optimizer steps."""
    batch_size: PositiveInt = 1024
    """Samples in each step."""
    lr: PositiveFloat = 1e-4
    """Peak learning rate of AdamW."""
    warmup_steps: NonNegativeInt = 2000
    """Steps of linear warmup."""
    decay_fraction: UnitInterval = 0.0
    """Final fraction of `steps` over which the learning rate decays linearly to 0."""
    weight_decay: NonNegativeFloat = 0.25
    """Weight decay of the matrices. Biases and norms are not decayed."""
    clip: NonNegativeFloat = 1.0
    """Maximum gradient norm. 0 disables clipping."""
    evaluate_every: PositiveInt = 50_000
    """Steps between points of the learning curve."""
    precision: ExplicitPrecision = ExplicitPrecision.fp32
    """Precision of the forward and backward passes."""
    compile: bool = False
    """Whether to use `torch.compile`."""
    init_from: ExpandedPath | None = None
    """Checkpoint that supplies the initial weights."""
    max_drift: NonNegativeFloat | None = 0.5
    """Maximum distance of a pretrained row from its initial value, relative to its initial norm. None is unbounded."""


class DesignTrialConfig(TrialConfig):
    """The architecture settings of the reversal and arithmetic experiments."""

    design: Annotated[str, AfterValidator(_validate_design)]
    """Name of a module in `ledom.lab.designs`."""
    multiplicity: PositiveInt = 1
    """Number of names that contain each token."""
    probe_size: PositiveInt = 3000
    """Maximum number of facts in a probe (an evaluation set)."""
    width: PositiveInt = 768
    """Hidden size."""
    heads: PositiveInt = 12
    """Number of attention heads."""
    mlp_ratio: PositiveInt = 4
    """Intermediate size of the MLP, as a multiple of `width`."""
    recognition_layers: PositiveInt = 1
    """Number of blocks that encode a name as a concept vector."""
    semantic_layers: PositiveInt = 1
    """Number of blocks that predict the answer from concept vectors."""
    dropout: HalfOpenUnitInterval = 0.1
    """Dropout probability."""
    tied: bool = True
    """Whether `concept` and `surface` tie the output head to the embedding."""
    norm: Literal["rms", "layer"] = "rms"
    """Normalization of the contrastive logits: RMSNorm of the prediction, or LayerNorm of it and of the candidates."""
    merge_duplicates: bool = False
    """Whether a name that recurs in a batch is one candidate, instead of one for each occurrence."""
    top_k: PositiveInt = 1
    """Number of memory slots that a name reads."""
    sharpness: NonNegativeFloat | None = None
    """Inverse temperature of the memory's softmax over cosine similarities. None uses scaled dot products."""

    @property
    def layer_count(self) -> int:
        return self.semantic_layers + (0 if self.design == "concept" else self.recognition_layers)

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"width ({self.width}) must be a multiple of heads ({self.heads})")
        return self

    def _check_sizes(self, name_count: int, fact_count: float) -> None:
        if self.multiplicity**2 > name_count:
            raise ValueError(
                f"multiplicity squared ({self.multiplicity**2:,}) must be at most the {name_count:,} names"
            )
        if self.top_k > name_count:
            raise ValueError(f"top_k ({self.top_k:,}) must be at most the {name_count:,} names")
        if fact_count > MAX_FACTS:
            raise ValueError(f"these settings generate about {fact_count:,.0f} facts; the limit is {MAX_FACTS:,}")


class ReversalTrialConfig(DesignTrialConfig):
    """A trial of `ledom lab reversal`."""

    rule_entities: PositiveInt = 50_000
    """Number of entities whose facts are trained in both directions."""
    relation_pairs: PositiveInt = 6
    """Number of relations, each of which has an inverse."""

    @property
    def test_entity_count(self) -> int:
        """The number of entities whose facts are trained in one direction and tested in the other."""
        return 2 * round(0.3 * self.rule_entities)

    @model_validator(mode="after")
    def _check_entities(self) -> Self:
        if self.rule_entities % 2:
            raise ValueError(f"rule_entities ({self.rule_entities:,}) must be even, since entities form pairs")
        if (entity_count := self.rule_entities + self.test_entity_count) % self.multiplicity:
            raise ValueError(f"multiplicity ({self.multiplicity}) must divide the {entity_count:,} entities")
        self._check_sizes(entity_count, self.relation_pairs * (self.rule_entities + self.test_entity_count / 2))
        return self


class ArithmeticTrialConfig(DesignTrialConfig):
    """A trial of `ledom lab arithmetic`."""

    modulus: PositiveInt = 10007
    """Modulus of the sums."""
    variables_per_value: PositiveInt = 10
    """Number of core variables that have each value. Their values are in the training set."""
    least_addend: PositiveInt = 10
    """Minimum of the range from which the two addends are sampled."""
    most_addend: PositiveInt = 49
    """Maximum of that range, inclusive."""
    exclusion_steps: int = Field(default=4, ge=0, le=100)
    """The addends, and values up to this many subtractions below them, are never the other operand of a rule sum."""
    trained_share: UnitInterval = 0.3
    """Fraction of the rule sums that is in the training set."""
    single_steps: PositiveInt = 3000
    """Number of single-step problems."""
    least_root: PositiveInt = 200
    """Minimum value of a tree's root."""
    most_root: PositiveInt = 800
    """Maximum value of a tree's root, inclusive."""
    trees: PositiveInt = 20
    """Number of trees for each branching factor."""
    branching: Annotated[tuple[PositiveInt, ...], BeforeValidator(_wrap_in_list)] = (10, 20, 30, 40)
    """Branching factors of the trees. One model trains on all of them, so this list is not swept."""

    def extract_problem_config(self) -> Self:
        """Return a copy with only the settings that determine the problems, so equal problems have equal configs."""
        fields = {key: value for key, value in self if key == "seed" or key not in DesignTrialConfig.model_fields}
        return self.model_validate(fields | {"design": "memory", "trained_share": 0})

    @model_validator(mode="after")
    def _check_problems(self) -> Self:
        max_offset, core_count = 3 * self.most_addend, self.modulus * self.variables_per_value
        if self.least_addend >= self.most_addend:
            raise ValueError(
                f"least_addend ({self.least_addend}) must be less than most_addend ({self.most_addend}), "
                "to give two distinct addends"
            )
        if self.least_root < max_offset or self.most_root + max_offset >= self.modulus:
            raise ValueError(
                f"no value in a tree may wrap around: least_root must be at least 3 x most_addend ({max_offset}), "
                f"and most_root + {max_offset} must be less than modulus ({self.modulus})"
            )
        if 1 in self.branching or len(set(self.branching)) < len(self.branching):
            raise ValueError("branching takes distinct factors of at least 2; at 1, the only path would be poisoned")
        node_count = self.trees * sum(1 + factor + factor**2 for factor in self.branching)
        name_count = core_count + self.single_steps + node_count
        self._check_sizes(name_count, 2 * core_count * self.variables_per_value + 5 * name_count)
        return self


class CurseTrialConfig(TrialConfig):
    """A trial of `ledom lab curse`."""

    arm: Literal["forward", "reverse", "both", "segments"]
    """The training direction. `segments` is forward, with a copy of each sentence whose segments are reversed."""
    people: int = Field(ge=2, le=4000)
    """Number of people in each of the two sentence orders."""
    paraphrases: int = Field(ge=1, le=400)
    """Number of training sentences for each person."""
    questions: int = Field(ge=1, le=100)
    """Number of questions for each person and each question order."""
    longest_segment: PositiveInt = 12
    """Maximum tokens in a segment, for the `segments` arm."""


class SweepOptions(BaseConfig):
    """The keys of a lab command that are not settings of a trial."""

    scale: Literal["small", "paper"] = "small"
    """Section of sweep.yaml: `small` is for two cores, and `paper` has the paper's sizes."""
    sweep: str = "default"
    """Name of a sweep in that section."""
    out: ExpandedPath | None = None
    """Output directory, by default runs/lab/COMMAND."""
    device: str = "all"
    """Devices to run trials on."""


class ArithmeticSweepOptions(SweepOptions):
    """The options of `ledom lab arithmetic`."""

    in_context: ExpandedPath | None = None
    """Language model to evaluate with the facts in its prompt."""
    max_new_tokens: PositiveInt = 256
    """Maximum tokens in an answer of that model."""
    train: bool = True
    """Whether to train the designs."""

    @model_validator(mode="after")
    def _check_arms(self) -> Self:
        if not (self.train or self.in_context):
            raise ValueError("train=false requires in_context=MODEL")
        return self


class CurseSweepOptions(SweepOptions):
    """The options of `ledom lab curse`."""

    forward: ExpandedPath | None = None
    """Checkpoint of the `forward` and `segments` arms."""
    reverse: ExpandedPath | None = None
    """Checkpoint of the `reverse` arm."""
    both: ExpandedPath | None = None
    """Checkpoint of the `both` arm."""
