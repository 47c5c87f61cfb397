import logging

import pytest

import tileweld as tw
from tileweld.plugin import Backend, Capabilities, DeviceInfo, FragmentShape, registry
from tileweld.runtime import select, selection


class Listing(Backend):
    lower = open = None

    def __init__(self, name, priority, *devices):
        self.name, self.priority, self.listed, self.asked = name, priority, devices, False

    def devices(self):
        self.asked = True
        if isinstance(self.listed[0], Exception):
            raise self.listed[0]
        return [
            DeviceInfo(name=name, driver="1", capabilities=Capabilities(**facts), integrated="Integrated" in name)
            for name, facts in self.listed
        ]


def gpu(name, units=8, **facts):
    return name, {"kind": "gpu", "compute_units": units, **facts}


def cpu(name, lanes=4):
    return name, {"kind": "cpu", "compute_units": 64, "vector_width": lanes}


@pytest.fixture
def install(monkeypatch):
    def install(*backends):
        plugins = registry.Registry()
        plugins.backends = {backend.name: backend for backend in backends}
        monkeypatch.setattr(registry, "_installed", plugins)
        monkeypatch.setattr(selection, "_announced", set())

    return install


@pytest.fixture
def machine(install):
    install(
        Listing("low", 1, cpu("Soft"), gpu("RTX 4090", 128), gpu("Iris")),
        Listing("high", 2, gpu("Iris"), gpu("RTX 4090", 128)),
        Listing("absent", 3, tw.BackendUnavailable("Its loader is missing", "Install the loader")),
        Listing("crashing", 4, OSError("no such library")),
    )


@pytest.mark.parametrize(
    ("backend", "device", "want"),
    [
        (None, None, "RTX 4090 (high)"),
        ("low", None, "RTX 4090 (low)"),
        ("low", 0, "Soft (low)"),
        ("high", "0", "Iris (high)"),
        (None, 2, "Iris (low)"),
        (None, "iris", "Iris (high)"),
        ("low", "4090", "RTX 4090 (low)"),
    ],
)
def test_choice(machine, backend, device, want):
    assert str(select(backend, device)) == want


def test_auto_prefers_any_gpu_then_the_widest_cpu_driver(install):
    install(Listing("high", 2, cpu("Narrow")), Listing("low", 1, gpu("Real")))
    assert select().name == "Real"
    install(Listing("high", 2, cpu("Narrow")), Listing("low", 1, cpu("Wide", 16)))
    assert select().name == "Wide"


def test_auto_prefers_a_discrete_gpu_whichever_backend_has_it(install):
    install(Listing("high", 2, gpu("Integrated", 96), gpu("Card", 28)))
    assert select().name == "Card"
    install(Listing("high", 2, gpu("Integrated", 96)), Listing("low", 1, gpu("Card", 28)))
    assert select().name == "Card"
    install(Listing("high", 2, gpu("Integrated")), Listing("low", 1, gpu("Integrated"), cpu("Wide", 16)))
    assert str(select()) == "Integrated (high)"


@pytest.mark.parametrize(("squad_memory", "want"), [(0, "high"), (1 << 16, "low")])
def test_auto_prefers_the_backend_that_has_squads(install, squad_memory, want):
    units = {"fragments": (FragmentShape("f16", 16, 16, 16),)}
    install(
        Listing("high", 2, gpu("Card", **units)), Listing("low", 1, gpu("Card", squad_memory=squad_memory, **units))
    )
    assert select().backend == want


def test_auto_loads_no_more_drivers_than_it_needs(install):
    install(spare := Listing("low", 1, gpu("Real")), Listing("high", 2, gpu("Real")))
    assert select().backend == "high" and not spare.asked


def test_an_argument_beats_the_environment(machine, monkeypatch):
    monkeypatch.setenv("TILEWELD_BACKEND", "low")
    monkeypatch.setenv("TILEWELD_DEVICE", "iris")
    assert str(select()) == "Iris (low)"
    assert str(select("auto")) == "Iris (high)"
    assert str(select(device="soft")) == "Soft (low)"
    assert select(device=tw.devices("high")[1]) is tw.devices("high")[1]


@pytest.mark.parametrize(
    ("backend", "device", "words"),
    [
        ("absent", None, "'absent' is unavailable: Its loader is missing. Install the loader"),
        ("crashing", None, "no such library"),
        ("cuda", None, "no backend 'cuda'. Choose from auto, low, high"),
        ("high", 2, "0: Iris .*1: RTX"),
        ("high", "9", "No device matches"),
        ("high", -1, "No device matches"),
        ("high", "soft", "No device matches"),
        ("high", 1.5, "an index, part of a name or a Device"),
    ],
)
def test_a_named_choice_never_becomes_another(machine, backend, device, words):
    with pytest.raises(tw.TileweldError, match=words):
        select(backend, device)


def test_a_device_of_another_backend_is_refused(machine):
    with pytest.raises(tw.TileweldError, match="doesn't belong"):
        select("high", tw.devices("low")[0])


def test_with_no_device_the_error_gives_every_reason(install):
    install(Listing("absent", 3, tw.BackendUnavailable("Its loader is missing", "Install it")))
    assert tw.devices() == []
    with pytest.raises(tw.BackendUnavailable, match=r"absent: Its loader is missing.*tileweld doctor"):
        select()


def test_the_choice_is_reported_once_and_a_software_device_says_so(machine, caplog):
    with caplog.at_level(logging.INFO, "tileweld"):
        for _ in range(2):
            select()
            select("low", "soft")
    assert [(record.levelname, record.message) for record in caplog.records] == [
        ("INFO", "Tileweld chose RTX 4090 (high)"),
        ("WARNING", "Tileweld runs on Soft (low), a software device: kernels run on the CPU"),
    ]
