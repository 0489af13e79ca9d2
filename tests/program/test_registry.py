import collections

import pytest
import torch
from torch.export import export

from ..support import (
    BOTH_MODES,
    Sharded,
    assert_runs,
    assert_same,
    dim,
    keyed,
    register,
    sharded,
    t,
)


def new_node_class(**options):
    """Completed registrations stay, so each test needs a class that no other has used."""
    return register(type("Node", (Sharded,), {}), list, **options)


@pytest.mark.mends("keyless-nodes", fails="flatten_with_keys_fn")
def test_node_registered_without_keys():
    node = new_node_class(keys=False)
    for strict in BOTH_MODES:
        args = (node([t(4, 3), t(4, 5)]),)
        program = export(sharded(), args, dynamic_shapes=([{0: dim()}, None],), strict=strict)
        assert_runs(program, sharded(), node([t(6, 3), t(4, 5)]))


def test_a_node_without_keys_compiles_as_one_graph():
    image = new_node_class(keys=False)([t(4, 3), t(4, 5)])
    run = torch.compile(export(sharded(), (image,)).module(), backend="eager", fullgraph=True)
    assert_same(run(image), sharded()(image))


@pytest.mark.mends("flatten-specs", fails="does not have a flatten_fn_spec")
def test_program_takes_a_registered_node():
    image = new_node_class()([t(4, 3), t(4, 5)])
    assert_runs(export(sharded(), (image,)), sharded(), image)


def test_program_takes_an_ordered_dict(strict):
    feed = collections.OrderedDict(ids=t(4), mask=t(5))
    assert_runs(export(keyed(), (feed,), strict=strict), keyed(), feed)
