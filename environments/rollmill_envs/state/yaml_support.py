"""PyYAML goes by exact types, so it has to be told that ours are dicts and lists."""

from typing import Any

from yaml.representer import Representer, SafeRepresenter

from rollmill_envs.state.values import DictLike, FrozenList


def dump_as_plain() -> None:
    dumper: Any
    for dumper in (SafeRepresenter, Representer):
        dumper.add_multi_representer(DictLike, lambda self, value: self.represent_data(dict(value.items())))
        dumper.add_multi_representer(FrozenList, lambda self, value: self.represent_data(list(value)))
