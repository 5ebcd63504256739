"""`generate(use_mtp=True)`, which makes a model of the checkpoint's draft layers at each call."""

from typing import Any

from transformers import cache_utils
from transformers.generation import candidate_generator

from ..architecture import decoder_of
from ..families import DECODERS
from ..quantization import drafts
from . import refusals
from .overrides import LayerForward, Override

_GENERATOR: Any = getattr(candidate_generator, "MTPCandidateGenerator", None)


def _from_codes(model: Any, generation_config: Any, logits_processor: Any) -> Any:
    """As transformers makes it, except that its constructor would read codes as weights."""
    made = object.__new__(_GENERATOR)
    made.num_mtp_layers = model.config.get_text_config().num_mtp_layers
    made.model_kwargs_overrides = {"output_hidden_states": -1}
    made.device = next(decoder_of(model).layers[-1].parameters()).device
    made.mtp_model = drafts.load(model, vars(model)[drafts.FOLDER], made.device)
    made.mtp_cache = cache_utils.MtpCache(config=model.config.get_mtp_config())
    made.mtp_cache.activate_past_recording(recurrent_states_to_keep=made.num_mtp_layers)
    made.do_sample, made.logits_processor = generation_config.do_sample, logits_processor
    made.is_main_model_prefill = True
    return made


class MakeCandidates(Override):
    """Each draft layer is a step of its own, on the cache and mask that transformers gives it."""

    method = "_get_candidate_generator"

    def _reads_codes(self, config: Any) -> bool:
        model = self.module()
        return bool(
            getattr(config, "use_mtp", False)
            and (config.assistant_early_exit, config.prompt_lookup_num_tokens) == (None, None)
            and getattr(model.config.get_text_config(), "num_mtp_layers", None)
            and drafts.FOLDER in vars(model)
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._reads_codes(config := kwargs.get("generation_config")):
            made = _from_codes(self.module(), config, kwargs["logits_processor"])
        else:
            made = self.plain(*args, **kwargs)
        if type(made) is _GENERATOR:
            self.settings.refuse(
                [refusals.ONLY_PAGED] * bool(DECODERS[self.kind.__name__].counts_key)
            )
            for block in (layer.mtp_block for layer in made.mtp_model.layers):
                displaced = vars(block).get("forward")
                vars(block)["forward"] = LayerForward(block, self.settings, self.kind, displaced)
        return made
