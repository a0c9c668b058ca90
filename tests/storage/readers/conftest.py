import pytest

from spikeline.cli.flags import format_flag
from spikeline.parameters import use_parameter_formatter


@pytest.fixture(autouse=True)
def use_command_line_flags():
    """Make messages name parameters as the command line does, such as "--size 400x250"."""
    with use_parameter_formatter(format_flag):
        yield
