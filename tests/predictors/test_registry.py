"""The registry and the recipes agree, and restoring imports neither the research rungs nor the fits."""

import subprocess
import sys

from kvdelta import Store
from kvdelta.fitting.recipes import RECIPES
from kvdelta.predictors.registry import FITS, PREDICTORS

EVERYDAY_USE = """
import sys
import kvdelta

def imported(*words):
    return [name for name in sys.modules if name.startswith("kvdelta.") and any(word in name for word in words)]

kv = kvdelta.KVCache.load("raw.safetensors")
for rung in ("fast", "layerwise", "linear", "linear@2", "auto"):
    codec = kvdelta.Codec.on_rung(sys.argv[1], rung)
    assert len(kvdelta.Codec().decompress(codec.compress(kv))) == len(kv)
    with kvdelta.Store(rung, codec) as store:
        assert len(store.get(kv.tokens)) == len(kv)
assert not imported("research", "fitting"), imported("research", "fitting")

kvdelta.Codec.from_caches([kv], progress=False)
assert imported("fitting") and not imported("research"), imported("research")
"""


def test_restoring_imports_no_fit_and_everyday_rungs_import_no_research(zoo, tmp_path):
    kv = zoo.cache(1100)
    kv.save(tmp_path / "raw.safetensors")
    for rung in ("fast", "layerwise", "linear", "linear@2", "auto"):
        with Store(tmp_path / rung, zoo.codec(rung)) as store:
            store.put(kv)
    command = [sys.executable, "-c", EVERYDAY_USE, zoo.folder("llama")]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr


def test_each_predictor_is_listed_under_its_own_name():
    assert all(method.name == name for name, method in PREDICTORS.items())


def test_each_fitted_predictor_has_a_recipe_with_the_fits_that_it_claims():
    assert {method.name for method in FITS.values()} == set(RECIPES)
    for name, recipe in RECIPES.items():
        assert callable(recipe.load().fit_on_model)
        assert hasattr(recipe.load(), "fit_on_caches") == FITS[name].fits_on_caches
