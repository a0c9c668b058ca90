from spikeline.stages.classic.tfp import TFP
from spikeline.stages.plugins.source_hash import get_code_identity
from spikeline.stages.registry import BUILT_IN_STAGES


class RenamedTFP(TFP):
    pass


def test_renaming_a_built_in_class_keeps_its_code_identity(monkeypatch):
    monkeypatch.setitem(BUILT_IN_STAGES, "tfp", BUILT_IN_STAGES["tfp"]._replace(target=f"{__name__}:RenamedTFP"))
    assert get_code_identity(RenamedTFP) == "TFP"
