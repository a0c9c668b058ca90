import pytest

from spikeline import SpikelineError
from spikeline.storage.filesystem.location import Location


def test_credentials_are_redacted_from_messages(monkeypatch):
    def raise_permission_error(url):
        raise PermissionError(f"denied {url} with hunter2 at https://example.org/a?Signature=abc")

    monkeypatch.setattr("fsspec.url_to_fs", raise_permission_error)
    file = Location.from_path("sftp://ada:hunter2@example.org/data") / "car.dat"
    with pytest.raises(SpikelineError, match=r"cannot read sftp://example\.org/data/car\.dat: denied") as error_info:
        file.read()
    assert not [secret for secret in ("hunter2", "Signature") if secret in str(error_info.value)]
    assert error_info.value.__suppress_context__
    assert Location.from_path("https://example.org/car.dat?Signature=abc").name == "car.dat"
    for url in ("s3://KEY:ab/cd@bucket/x.dat", "s3://bucket/x.dat?sig=abc"):
        assert str(Location.from_path(url)) == "s3://bucket/x.dat"
    assert str(Location.from_path("http://host:80/take@2.dat")) == "http://host:80/take@2.dat"


def test_glob_takes_existing_directory_name_literally(tmp_path):
    files = [Location.from_path(tmp_path / directory / "car.dat") for directory in ("take[1]", "take1", "take2")]
    for file in files:
        file.write(b"x")
    assert Location.from_path(tmp_path / "take[1]" / "*.dat").glob() == files[:1]
    assert Location.from_path(tmp_path / "take[12]" / "*.dat").glob() == files[1:]


def test_removal_takes_a_name_literally(tmp_path):
    for root in (Location.from_path(tmp_path), Location.from_path("memory://literal")):
        for name in ("take[1]", "take1"):
            (root / name / "file").write(b"x")
        (root / "take[1]").remove()
        assert [(root / name / "file").stat() is None for name in ("take[1]", "take1")] == [True, False]


def test_an_azure_url_keeps_its_container():
    first, second = (Location.from_path(f"abfs://{name}@account.dfs.core.windows.net/a.dat") for name in ("one", "two"))
    assert str(first) == "abfs://one@account.dfs.core.windows.net/a.dat"
    assert not first.contains(second)
    assert str(Location.from_path("abfs://account:secret@container/a.dat")) == "abfs://container/a.dat"


@pytest.mark.parametrize(
    ("url", "name", "parent"),
    [
        ("/data/a::b/c::d.dat", "c::d.dat", "/data/a::b"),
        ("s3://bucket/takes/a.dat", "a.dat", "s3://bucket/takes"),
        ("simplecache::s3://bucket/takes/a.dat", "a.dat", "simplecache::s3://bucket/takes"),
        ("zip://takes/a.dat::s3://bucket/b.zip", "a.dat", "zip://takes::s3://bucket/b.zip"),
        ("zip://a.dat::/data/b.zip", "a.dat", "zip://::/data/b.zip"),
    ],
)
def test_the_name_and_parent_of_a_chained_url(url, name, parent):
    assert (Location.from_path(url).name, Location.from_path(url).parent.url) == (name, parent)
