"""PyTorch's tools treat the stock form as they treat a twin written by hand."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import torchcaffe
from torchcaffe import converters

from ..support.nets import conv, define, fc, inputs, layer

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]

TRANSPOSED = "inner_product_param { num_output: 32 transpose: true }"
NET = [
    inputs(x=(2, 3, 12, 12)),
    conv("x", "conv1", "num_output: 8 kernel_size: 3 pad: 1"),
    layer("BatchNorm", "conv1", "conv1", "batch_norm_param { use_global_stats: true }", "bn1"),
    layer("Scale", "conv1", "conv1", "scale_param { bias_term: true }", "scale1"),
    layer("ReLU", "conv1", "conv1", name="relu1"),
    conv("conv1", "conv2", "num_output: 8 kernel_size: 1"),
    layer("Eltwise", "conv1 conv2", "sum"),
    layer("Pooling", "sum", "pool", "pooling_param { pool: AVE kernel_size: 3 stride: 2 }"),
    layer("InnerProduct", "pool", "fc1", TRANSPOSED),
    layer("ReLU", "fc1", "fc1", name="relu2"),
    fc("fc1", "fc2", 4),
]


class Twin(nn.Module):
    def __init__(self, caffes):
        super().__init__()
        self.conv1, self.bn1, self.relu1 = nn.Conv2d(3, 8, 3, 1, 1), nn.BatchNorm2d(8), nn.ReLU()
        self.conv2, self.pool = nn.Conv2d(8, 8, 1), nn.AvgPool2d(3, 2, ceil_mode=True)
        self.fc1, self.relu2, self.fc2 = nn.Linear(288, 32), nn.ReLU(), nn.Linear(32, 4)
        state = {key.replace("scale1", "bn1"): value for key, value in caffes.items()}
        total = state.pop("bn1.weight_sum")
        state["bn1.running_mean"] = state.pop("bn1.mean_sum") / total
        state["bn1.running_var"] = state.pop("bn1.variance_sum") / total
        self.load_state_dict(state | {"fc1.weight": state["fc1.weight"].T}, strict=False)

    def forward(self, x):
        x = self.relu1(self.bn1(self.conv1(x)))
        x = self.pool(x + self.conv2(x)).flatten(1)
        return self.fc2(self.relu2(self.fc1(x)))


@pytest.fixture
def pair():
    model = torchcaffe.load(define(*NET))
    with torch.no_grad():
        for key, tensor in model.state_dict().items():
            tensor.uniform_(0.5, 2) if key.endswith("_sum") else tensor.normal_(0, 0.2)
    return torchcaffe.to_torch(model), Twin(model.state_dict()).eval()


X = torch.randn(6, 3, 12, 12, generator=torch.Generator().manual_seed(1))
BATCHES = DataLoader(TensorDataset(X, torch.arange(6) % 4), batch_size=3)


def alike(pair, work):
    results = []
    for model in pair:
        torch.manual_seed(0)
        results.append(work(model))
    torch.testing.assert_close(*results)
    return results[0]


def train(model):
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.05)
    for x, labels in BATCHES:
        optimizer.zero_grad()
        F.cross_entropy(model(x), labels).backward()
        optimizer.step()


def test_captum(pair):
    attr = pytest.importorskip("captum.attr")
    shares = alike(pair, lambda model: attr.DeepLift(model).attribute(X, X * 0, target=1))
    change = (pair[1](X) - pair[1](X * 0))[:, 1]
    torch.testing.assert_close(shares.sum((1, 2, 3)), change, rtol=1e-3, atol=1e-3)
    assert alike(pair, lambda model: attr.GuidedBackprop(model).attribute(X, target=1)).any()


def test_lora_trains_merges_and_goes_back_to_caffe(pair, tmp_path):
    peft = pytest.importorskip("peft")
    before = pair[0](X)

    def work(model):
        wrapped = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["conv1", "fc1"]))
        train(wrapped)
        return wrapped.merge_and_unload().eval()(X)

    merged = alike(pair, work)
    assert not torch.allclose(merged, before, atol=1e-3)
    converters.to_caffe(pair[0], X, tmp_path / "new.prototxt", tmp_path / "new.caffemodel")
    torch.testing.assert_close(
        torchcaffe.load(define(*NET), tmp_path / "new.caffemodel")(X), merged
    )


def test_torchao(pair):
    quantization = pytest.importorskip("torchao.quantization")
    before = pair[0](X)

    def work(model):
        quantization.quantize_(model, quantization.Int8WeightOnlyConfig())
        return model(X)

    assert not torch.equal(alike(pair, work), before)


def test_torch_pruning_and_back_to_caffe(pair, tmp_path):
    pruning = pytest.importorskip("torch_pruning")

    def work(model):
        importance = pruning.importance.GroupMagnitudeImportance()
        options = {"pruning_ratio": 0.5, "ignored_layers": [model.fc2]}
        pruning.pruner.MetaPruner(model, X, importance, **options).step()
        return model(X)

    pruned = alike(pair, work)
    converters.to_caffe(pair[0], X, tmp_path / "new.prototxt", tmp_path / "new.caffemodel")
    again = torchcaffe.load(tmp_path / "new.prototxt", tmp_path / "new.caffemodel")
    assert again.scale1.weight.shape == (4,)
    torch.testing.assert_close(again(X), pruned)


def test_torchinfo(pair):
    torchinfo = pytest.importorskip("torchinfo")

    def work(model):
        summary = torchinfo.summary(model, input_data=X, verbose=0)
        return summary.total_params, summary.total_mult_adds

    assert min(alike(pair, work)) > 0


def test_sync_batchnorm_and_update_bn(pair):
    before = pair[0].bn1.running_mean.clone()

    def work(model):
        synced = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(model))
        assert type(synced.bn1) is nn.SyncBatchNorm
        torch.optim.swa_utils.update_bn(BATCHES, model)
        return model.bn1.running_mean, model(X), synced.eval()(X)

    assert not torch.equal(alike(pair, work)[0], before)


def test_lightning(pair, tmp_path):
    lightning = pytest.importorskip("lightning")

    class Task(lightning.LightningModule):
        def __init__(self, net):
            super().__init__()
            self.net = net.train()

        def training_step(self, batch):
            return F.cross_entropy(self.net(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.05)

    def work(model):
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = lightning.Trainer(
            max_epochs=2, accelerator="cpu", default_root_dir=tmp_path, **quiet
        )
        trainer.fit(Task(model), BATCHES)
        return model.eval()(X)

    before = pair[0](X)
    assert not torch.allclose(alike(pair, work), before, atol=1e-3)
