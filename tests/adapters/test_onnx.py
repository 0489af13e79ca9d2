import pytest
import torch

from ..support import RELEASE, module, only_on, t, two

pytestmark = only_on("2.5", because="torch.onnx.export(dynamo=True) with dynamic_shapes")


class Unregistered:
    pass


def to_onnx(model, args, shapes, **options):
    model = model.eval()
    return torch.onnx.export(
        model, args, dynamic_shapes=shapes, dynamo=True, verbose=False, **options
    )


@pytest.mark.behaviour
def test_onnx_with_a_list_for_a_tuple_and_a_dict_output(tmp_path):
    import onnxruntime

    model = module(lambda self, xs: {"sum": xs[0] + xs[1], "doubled": xs[0] * 2})
    batch = torch.export.Dim("batch", min=2, max=64)
    to_onnx(model, ((t(4, 3), t(4, 3)),), ([{0: batch}, {0: batch}],)).save(tmp_path / "model.onnx")

    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert all(isinstance(each.shape[0], str) for each in session.get_inputs())
    xs = (t(7, 3), t(7, 3))
    feed = {each.name: x.numpy() for each, x in zip(session.get_inputs(), xs, strict=True)}
    results = [torch.from_numpy(result) for result in session.run(None, feed)]
    torch.testing.assert_close(results, list(model(xs).values()))


@pytest.mark.mends("onnx-refusals", fails="ExportError|OnnxExporterError")
def test_onnx_raises_a_refusal():
    with pytest.raises(ValueError, match="y: Unregistered is not registered"):
        to_onnx(two(), (t(4, 3), Unregistered()), None)


def test_onnx_does_not_fall_back_to_a_static_model():
    with pytest.raises(ValueError, match="x: no axis 2"):
        to_onnx(two(), (t(4, 3), t(4)), ({2: "batch"}, None))


@pytest.mark.mends("onnx-axis-names", fails="'many', 'few'")
def test_onnx_keeps_axis_names_apart():
    inputs = to_onnx(two(), (t(4), t(5)), {"y": {0: "many"}, "x": {0: "few"}}).model.graph.inputs
    names = [each.shape[0].value for each in inputs]
    assert len(set(names)) == 2
    if RELEASE >= (2, 7):  # the exporter keeps no names before
        assert names == ["few", "many"]
