import pytest

from helpers import locate
from triton_builder import InputError


@pytest.mark.parametrize(
    ("files", "chosen"),
    [
        ("step_500/w.pt step_1000/w.pt logs/a.txt", "step_1000/w.pt"),
        ("model.safetensors training_args.bin checkpoint-5/model.safetensors", "model.safetensors"),
        ("checkpoint-5/model.safetensors checkpoint-5/optimizer.pt", "checkpoint-5/model.safetensors"),
        ("lightning_logs/version_0/checkpoints/a.ckpt", "lightning_logs/version_0/checkpoints/a.ckpt"),
        ("model_best.pth.tar", "model_best.pth.tar"),
        ("final.pt checkpoints/epoch_1.pt", None),
        ("init.pt step_500/w.pt", None),
        ("step_500/w.pt epoch_3/w.pt", None),
        ("step_500/w.pt final/w.pt", None),
        ("model.safetensors model_ema.safetensors", None),
    ],
)
def test_a_folder_leads_to_one_checkpoint_or_to_a_question(tmp_path, files, chosen):
    for file in files.split():
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / file).touch()
    if chosen:
        assert locate(".", tmp_path).origin == chosen
    else:
        with pytest.raises(InputError, match="holds several checkpoints"):
            locate(".", tmp_path)
