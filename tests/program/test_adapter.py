import copy

import pytest
from torch.export import FlatArgsAdapter, export, unflatten

from ..support import assert_same, first_two, t, two


class Oldest(FlatArgsAdapter):
    def adapt(self, target_spec, input_spec, input_args):
        return input_args[:2]


class WithMetadata(FlatArgsAdapter):
    def adapt(self, target_spec, input_spec, input_args, metadata):
        assert isinstance(metadata, dict)
        return input_args[:2]


class Newest(FlatArgsAdapter):
    def adapt(self, target_spec, input_spec, input_args, metadata, obj):
        return list(obj[:2])


class Refuses(FlatArgsAdapter):
    def adapt(self, *args, **kwargs):
        raise NotImplementedError


@pytest.mark.mends("adapter-signature", fails=r"TypeError: .*adapt\(\)")
def test_adapter_written_for_any_release():
    x, y = t(3), t(4)
    program = export(two(), (x, y))
    for adapter in (Oldest(), WithMetadata(), Newest()):
        assert_same(unflatten(program, adapter)(x, y, t(5)), two()(x, y))


@pytest.mark.mends("unflatten-meta", fails="Cannot access data pointer")
def test_deep_copy_after_unflatten():
    x, y = t(3), t(4)
    program = export(two(), (x, y))
    unflatten(program)
    assert_same(copy.deepcopy(program.module())(x, y), two()(x, y))


def test_the_adapter_gets_every_call_of_another_structure():
    xs = [t(3), t(4)]
    run = unflatten(export(first_two(), (tuple(xs),)), Refuses())
    assert_same(run(tuple(xs)), first_two()(xs))
    for other in (xs, (*xs, t(5))):
        with pytest.raises(NotImplementedError):
            run(other)
