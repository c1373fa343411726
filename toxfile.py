"""Let tox's environments share one install. tox would rebuild a folder that another name made."""

from typing import Any

from tox.plugin import impl
from tox.tox_env.api import ToxEnv
from tox.tox_env.info import Info
from tox.tox_env.python.virtual_env.runner import VirtualEnvRunner
from tox.tox_env.register import ToxEnvRegister


class _NamelessInfo(Info):
    def compare(self, value: Any, section: str, sub_section: str | None = None) -> Any:
        if section == ToxEnv.__name__:
            value = value | {"name": "shared"}
        return super().compare(value, section, sub_section)


class _SharedRunner(VirtualEnvRunner):
    @staticmethod
    def id() -> str:
        return "shared"

    @property
    def cache(self) -> Info:
        return _NamelessInfo(self.env_dir)


@impl
def tox_register_tox_env(register: ToxEnvRegister) -> None:
    register.add_run_env(_SharedRunner)
