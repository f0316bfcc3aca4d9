"""The one interface to every runtime."""

from triton_builder.core.cases import Arrays


class Runner:
    """An artifact, loaded from its final files. A TensorRT plan has one runner per profile."""

    profile: int | None = None
    keeps_to_cpu = False  # whatever the build's target

    def accepts(self, inputs: Arrays) -> bool:
        return True

    def infer(self, inputs: Arrays) -> Arrays:
        raise NotImplementedError

    def responses(self, inputs: Arrays) -> list[Arrays]:
        """Returns each response, where `infer` joins those of a decoupled model."""
        return [self.infer(inputs)]

    def require_servable(self) -> None:
        """Raises CheckError if Triton would refuse to load it, although its answers are right."""

    def notes(self) -> list[str]:
        """Returns notes for the user about what running the artifact revealed."""
        return []
