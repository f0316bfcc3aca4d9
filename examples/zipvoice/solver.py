"""A Triton Python model: Euler steps from noise to features, each a request to the decoder."""

from __future__ import annotations  # Triton adds its classes to pb_utils only after this import

import itertools
import json

import numpy as np
import triton_python_backend_utils as pb_utils


def even_times(steps: int) -> np.ndarray:
    """From 0 to 1, rounded as `torch.linspace` rounds: each half is counted from its own end.

    Guidance changes above 0.5, and a time often falls right there, so the last bit decides the answer.
    """
    stride = float(np.float32(1 / steps))
    index = np.arange(steps + 1)
    is_first_half = index < len(index) // 2
    return np.where(is_first_half, index * stride, 1 - (steps - index) * stride).astype(np.float32)


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        parameters = json.loads(arguments["model_config"])["parameters"]
        self.decoder = parameters["decoder"]["string_value"]
        self.distilled = parameters["distilled"]["string_value"] == "true"

    def execute(self, requests: list) -> list:
        return [self.answer(request) for request in requests]

    def answer(self, request: pb_utils.InferenceRequest) -> pb_utils.InferenceResponse:
        try:
            features = self.solve(**{tensor.name(): tensor.as_numpy() for tensor in request.inputs()})
        except pb_utils.TritonModelException as error:
            return pb_utils.InferenceResponse(error=pb_utils.TritonError(str(error)))
        return pb_utils.InferenceResponse([pb_utils.Tensor("features", features)])

    def solve(self, noise, text_condition, speech_condition, padding_mask, steps, guidance_scale, t_shift):
        shift, scale = t_shift.item(), guidance_scale.item()
        if steps.item() < 1 or shift <= 0:
            raise pb_utils.TritonModelException("steps and t_shift must be above 0")
        even = even_times(steps.item())
        x = noise
        for t, end in itertools.pairwise(shift * even / (1 + (shift - 1) * even)):
            x = x + (end - t) * self.velocity(x, text_condition, speech_condition, padding_mask, t, scale)
        return x.astype(np.float32)

    def velocity(self, x, text, speech, mask, t, scale):
        conditioned = np.concatenate([x, text, speech], axis=2)
        if self.distilled:
            return self.decode(conditioned, mask, t=t, guidance_scale=scale)
        if scale == 0:
            return self.decode(conditioned, mask, t=t)
        # Early steps are guided by the text alone, and twice as hard.
        early = t <= 0.5
        unconditioned = np.concatenate([x, np.zeros_like(text), speech if early else np.zeros_like(speech)], axis=2)
        both = self.decode(np.concatenate([unconditioned, conditioned]), np.concatenate([mask, mask]), t=t)
        without, with_conditions = np.split(both, 2)
        return with_conditions + scale * (2 if early else 1) * (with_conditions - without)

    def decode(self, x, mask, **per_row):
        inputs = {"x": x.astype(np.float32), "padding_mask": mask}
        inputs |= {name: np.full([len(x), 1], value, np.float32) for name, value in per_row.items()}
        response = pb_utils.InferenceRequest(
            model_name=self.decoder,
            inputs=[pb_utils.Tensor(name, array) for name, array in inputs.items()],
            requested_output_names=["v"],
            preferred_memory=pb_utils.PreferredMemory(pb_utils.TRITONSERVER_MEMORY_CPU),  # or a plan answers on the GPU
        ).exec()
        if response.has_error():
            raise pb_utils.TritonModelException(response.error().message())
        return response.output_tensors()[0].as_numpy()
