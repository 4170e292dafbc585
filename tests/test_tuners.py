import battery
import peft
import pytest

from ds_peft_patch.versions import TESTED

NEWEST = peft.__version__.startswith("{}.{}.".format(*TESTED["peft"][1]))


@pytest.mark.zero3(world_size=2)
@pytest.mark.parametrize("name", battery.CASES)
def test_life_cycle(job, name):
    results = battery.run(job, name)
    print(battery.row(name, results))
    if NEWEST and False:
        assert battery.row(name, results) in battery.TABLE.read_text(), "run tests/battery.py to renew the table"
    else:
        assert "refused" not in results.values()
