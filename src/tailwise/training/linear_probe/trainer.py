"""The trainer of the `frozen` mode."""

from dataclasses import replace
from functools import cache, cached_property, partial
from pathlib import Path

import numpy as np

from tailwise.config.methods import LDAM_SCALE
from tailwise.config.recipe import Recipe
from tailwise.config.train import TrainConfig
from tailwise.data.decoding import Size
from tailwise.evaluation.novelty import compute_novelty, l2_normalize, select_reference_indices
from tailwise.models.backbones.registry import load_backbone, select_backbone_input_size
from tailwise.models.backbones.tiled_dinov2 import TiledDinov2Backbone
from tailwise.models.description import ProbeDescription
from tailwise.models.devices import disable_tf32
from tailwise.models.names import DEFAULT_BACKBONES
from tailwise.models.probe import ProbeHead, get_probe_weights, load_probe
from tailwise.models.weights import find_pretrained
from tailwise.training.examples import Examples
from tailwise.training.inputs import RuntimeOptions, TrainingData, TrainingPlan
from tailwise.training.linear_probe.features import FeatureExtractor
from tailwise.training.linear_probe.head import HeadResult, fit_head
from tailwise.training.linear_probe.stacking import can_fit_patch_head, stack_patch_head, suggests_local_evidence
from tailwise.training.linear_probe.transform_cache import load_or_fit_transform
from tailwise.training.planning import DEFAULT_METHOD, resolve_plan
from tailwise.training.result import (
    CROSS_VALIDATION,
    VALIDATION_SPLIT,
    TrainingResult,
    describe_alpha_choice,
    record_settings,
    select_error_sample,
)
from tailwise.utils.errors import InputError

_SOLVER_ALPHAS = (1.0, 2.0, 3.0, 4.5, 7.0, 11.0, 16.0, 32.0)
_SGD_ALPHAS = {"linear": (2.0, 4.0, 8.0), "cosine": (4.0, 8.0, 16.0, LDAM_SCALE)}
_SGD_RECIPE = Recipe(epochs=12, learning_rate=1.0, batch_size=256, keep="last", clip=1.0)
_HIGH_EFFORT_SCALE = 4
"""Images of 32 pixels then get the size of pretraining."""


class PreparedFeatures:
    """What all heads on one backbone share: the features, their transform, and the novelty scores."""

    def __init__(self, data: TrainingData, plan: TrainingPlan, runtime: RuntimeOptions) -> None:
        pretrained = find_pretrained(str(plan.model))
        # Token merging costs about a point of accuracy, which is justified only where int8 gives no speedup.
        allow_token_merging = plan.effort == "normal" and runtime.context.has_slow_int8
        self.backbone = load_backbone(pretrained, data.train.image_size, plan.input_size, allow_token_merging)
        self._create_extractor = cache(partial(FeatureExtractor, self.backbone, pretrained, runtime))
        self._extracted: dict[tuple[int, bytes, bool], tuple[Examples, Examples, list[int]]] = {}
        is_tiled = isinstance(self.backbone, TiledDinov2Backbone)
        is_always_tried = not data.task.has_exclusive_classes or plan.effort == "high" or is_tiled
        self.has_tokens = is_always_tried and can_fit_patch_head(self.backbone, data.train, plan, runtime)
        """Whether a patch head is certain to be tried, so that the first pass keeps the tokens."""
        features, self.images_per_process = self._extract_features(data.train, self.has_tokens)
        features_key, device = self._create_extractor(self.has_tokens).key, runtime.context.device
        self.transform, train = load_or_fit_transform(features, features_key, self.backbone, data.seed, device)
        self.features = replace(features, groups=train.groups)
        self._validation_features = self.get_features(data.validation) if data.validation else None
        validation = self.transform.project_features(self._validation_features) if self._validation_features else None
        self.data = replace(data, train=train, validation=validation)
        """The training data with the head's inputs in place of pixels."""
        self._references = self.features[select_reference_indices(train.strata, data.seed)]

    def get_features(self, examples: Examples, with_tokens: bool = False) -> Examples:
        """Return `examples` with their features as inputs. They are computed on the first call."""
        return self._extract_features(examples, with_tokens or self.has_tokens)[0]

    def get_tokens(self, examples: Examples) -> Examples:
        """Return `examples` with their patch tokens (examples, patches, width) as inputs."""
        rows = self.get_features(examples, with_tokens=True).inputs[:, self.backbone.feature_count :]
        return examples.replace_inputs(rows.reshape(len(rows), -1, self.backbone.patch_token_width))

    def compute_logits(self, head: ProbeHead, examples: Examples) -> np.ndarray:
        """Return the logits of `head` for `examples` of pixels."""
        if not len(examples):
            return np.empty((0, examples.class_count), np.float32)
        return head.compute_logits(self.get_features(examples, head.patch_head is not None).inputs)

    def _extract_features(self, examples: Examples, with_tokens: bool) -> tuple[Examples, list[int]]:
        key = id(examples.inputs), examples.row_indices.tobytes(), with_tokens
        if key not in self._extracted:  # Keeping `examples` alive keeps the id unique.
            self._extracted[key] = examples, *self._create_extractor(with_tokens).extract_features(examples)
        return self._extracted[key][1:]

    @cached_property
    def reference_embeddings(self) -> np.ndarray:
        """Unit-length embeddings of a sample of the training examples."""
        return self.get_embeddings(self._references)

    @cached_property
    def validation_novelty(self) -> np.ndarray:
        """The novelty of the validation split, or else of the cross-validated examples outside their own groups."""
        if self._validation_features:
            return compute_novelty(self.get_embeddings(self._validation_features), self.reference_embeddings)
        validated = self.features[self.transform.folds.validated_indices]
        groups = validated.groups, self._references.groups
        return compute_novelty(self.get_embeddings(validated), self.reference_embeddings, groups)

    def get_embeddings(self, features: Examples) -> np.ndarray:
        """Return the unit-length embeddings among `features`."""
        return l2_normalize(features.inputs[features.row_indices, self.backbone.embedding_columns])


class LinearProbeTrainer:
    """Fits an OLM head on a frozen backbone. See `Trainer` for each method's contract."""

    def __init__(self, data: TrainingData, runtime: RuntimeOptions) -> None:
        self.data, self.runtime = data, runtime
        self._prepared: dict[tuple[object, ...], PreparedFeatures] = {}

    @classmethod
    def select_input_size(cls, config: TrainConfig, typical_size: Size) -> Size:
        """Return the size that the backbone chooses. A higher effort enlarges small images further."""
        scale = _HIGH_EFFORT_SCALE if config.effort == "high" else 1
        scaled_size = scale * typical_size[0], scale * typical_size[1]
        return select_backbone_input_size(find_pretrained(get_backbone_name(config)), scaled_size, config.image_size)

    @classmethod
    def create_plan(cls, config: TrainConfig, data: TrainingData) -> TrainingPlan:
        """Use the solver if the objective is one fixed loss on a linear head, and SGD otherwise."""
        plan = resolve_plan(
            config,
            data,
            mode="frozen",
            model=get_backbone_name(config),
            input_size=cls.select_input_size(config, data.typical_size) if data.typical_size else (0, 0),
            default_method=DEFAULT_METHOD,
            default_recipe=replace(_SGD_RECIPE, weight_decay=1 / len(data.train)),
            min_step_count=150,
        )
        recipe = plan.recipe
        is_solvable = plan.method.is_single_stage and recipe.head == "linear" and config.loss is None
        if is_solvable and not (config.epochs or config.recipe):
            recipe = replace(recipe, optimizer="lbfgs")
        if recipe.optimizer == "lbfgs" and not is_solvable:
            raise InputError(
                "recipe.optimizer='lbfgs' needs a linear head and a built-in method with a single fixed loss, got "
                f"recipe.head={recipe.head!r} and method={config.method!r}."
            )
        alphas = _SOLVER_ALPHAS if recipe.optimizer == "lbfgs" else _SGD_ALPHAS[recipe.head]
        return replace(plan, recipe=recipe, alphas=plan.alphas if plan.is_alpha_given else alphas)

    @classmethod
    def create_untrained_model(
        cls, data: TrainingData, plan: TrainingPlan
    ) -> tuple[ProbeDescription, dict[str, np.ndarray]]:
        """Return the backbone under a linear head of zeros."""
        backbone = load_backbone(find_pretrained(str(plan.model)), data.train.image_size, plan.input_size)
        weight = np.zeros((backbone.feature_count, data.train.class_count), np.float32)
        description = ProbeDescription(backbone=backbone.description, class_count=data.train.class_count)
        return description, get_probe_weights(backbone, ProbeHead(weight[:, 0], weight, weight[0]))

    def prepare_features(self, plan: TrainingPlan) -> PreparedFeatures:
        """Return the features and the transform for the backbone of `plan`. They are computed on the first call."""
        key = plan.model, plan.input_size, plan.effort
        if key not in self._prepared:
            with disable_tf32():
                self._prepared[key] = PreparedFeatures(self.data, plan, self.runtime)
        return self._prepared[key]

    def train(self, plan: TrainingPlan, checkpoint_directory: Path | None = None) -> TrainingResult:
        """Fit one head. It needs no checkpoints, because the features are cached."""
        prepared = self.prepare_features(plan)
        data, transform = prepared.data, prepared.transform
        fitted = fit_head(data, transform, plan, self.runtime)
        head, training_logits, notes = fitted.head.compose_with(transform), fitted.training_logits, []
        train, indices = replace(self.data.train, groups=data.train.groups), transform.folds.validated_indices
        if self._should_try_patch_head(prepared, fitted, plan):
            arguments = prepared.get_tokens(train), transform.folds, plan, self.runtime.context.device
            with disable_tf32():
                head, training_logits, note = stack_patch_head(head, training_logits, *arguments)
            notes.append(note)
        if self.data.validation:
            examples, source = self.data.validation, VALIDATION_SPLIT
            logits = prepared.compute_logits(head, examples)
        else:
            examples, source, logits = train[indices], CROSS_VALIDATION, training_logits[indices]
        description = ProbeDescription(backbone=prepared.backbone.description, class_count=data.train.class_count)
        trials = fitted.trials if len(plan.alphas) > 1 else []
        view_weights = ", ".join(f"{name} {weight:.0%}" for name, weight in transform.view_weights.items())
        return TrainingResult(
            model=description,
            weights=get_probe_weights(prepared.backbone, head),
            settings=record_settings(plan, self.runtime, description, fitted.tau_norm),
            alpha=fitted.alpha,
            alpha_chosen_by=describe_alpha_choice(plan, len(trials), "cross-validation"),
            alpha_search=[trial.summary for trial in trials],
            residual_prior=plan.method.residual_prior,
            class_counts=data.train.class_counts,
            validation_examples=examples,
            validation_source=source,
            validation_logits=logits,
            fitted_logits=prepared.compute_logits(head, select_error_sample(examples)),
            validation_novelty=prepared.validation_novelty,
            reference_embeddings=prepared.reference_embeddings,
            images_per_process=prepared.images_per_process,
            training_logits=training_logits,
            training_embeddings=prepared.get_embeddings(prepared.features).astype(np.float16),
            history=fitted.history,
            notes=[f"Weights of the backbone's layers: {view_weights}."] * (len(transform.view_weights) > 1) + notes,
        )

    def compute_logits(self, result: TrainingResult, examples: Examples, plan: TrainingPlan) -> np.ndarray:
        """Apply the result's head to the features of `examples`, which are kept for further heads."""
        assert isinstance(result.model, ProbeDescription)
        return self.prepare_features(plan).compute_logits(load_probe(result.model, result.weights)[1], examples)

    def _should_try_patch_head(self, prepared: PreparedFeatures, fitted: HeadResult, plan: TrainingPlan) -> bool:
        """Without the tokens at hand, a patch head takes a second pass of the backbone, which needs evidence."""
        if not (fitted.trials and can_fit_patch_head(prepared.backbone, self.data.train, plan, self.runtime)):
            return False
        score = max(trial.score for trial in fitted.trials)
        is_worth_second_pass = self.runtime.allows_second_pass and suggests_local_evidence(prepared.transform, score)
        return prepared.has_tokens or is_worth_second_pass


def get_backbone_name(config: TrainConfig) -> str:
    """Return the pretrained model that `config` names, or the default for its effort."""
    return str(config.model or DEFAULT_BACKBONES[config.effort])
