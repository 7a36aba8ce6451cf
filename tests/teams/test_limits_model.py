"""Random calls under nested limits, against a model that counts and sorts from scratch."""

import copy
import random
from dataclasses import dataclass, field

import pytest
from pages_of import PAGE, insides_of, names, pages

import tensorwell as tw
from tensorwell_core.store import fsck

PREFIXES = ["a/", "a/b/", "c/"]
NAMES = [f"{prefix}{number}" for prefix in (*PREFIXES, "d/") for number in range(4)]


@dataclass
class Model:
    versions: dict = field(default_factory=dict)
    """Each name's storages, newest first."""
    keeps: dict = field(default_factory=dict)
    """Of a group. A tensor has zero."""
    sizes: dict = field(default_factory=dict)
    last_use: dict = field(default_factory=dict)
    limits: dict = field(default_factory=dict)

    def references(self, prefix):
        return [it for name, its in self.versions.items() if name.startswith(prefix) for it in its]

    def used(self, prefix):
        return sum(self.sizes[storage] for storage in set(self.references(prefix)))

    def evict(self, prefix, spared):
        references = self.references(prefix)
        frees = [
            name
            for name, (storage, *_) in self.versions.items()
            if name.startswith(prefix) and self.keeps[name] < 2 and storage != spared
            if references.count(storage) == 1
        ]
        for name in sorted(frees, key=lambda name: self.last_use[self.versions[name][0]]):
            if self.used(prefix) > self.limits[prefix][0]:
                del self.versions[name]

    def fits(self, before, storage):
        """After evicting what it may."""
        grown = [prefix for prefix in self.limits if self.used(prefix) > before.used(prefix)]
        for prefix in sorted(grown, reverse=True):
            size, evict = self.limits[prefix]
            if self.used(prefix) <= before.used(prefix):
                continue
            if evict:
                self.evict(prefix, storage)
            if self.used(prefix) > size:
                return False
        return True


def choose_call(store, model, rng, now):
    """Changes the model, and returns the same call of the store with the storage that it uses."""
    name, size = rng.choice(NAMES), rng.randint(1, 4)
    other = rng.choice(sorted(model.versions) or [None])
    is_free, is_tensor = name not in model.versions, other and not model.keeps[other]
    storage = other and model.versions[other][0]
    match rng.choice(["put"] * 4 + ["group", "link", "rename", "grow", "read", "read", "delete"]):
        case "put" if is_free or not model.keeps[name]:
            model.versions[name], model.keeps[name], model.sizes[now] = [now], 0, size
            return lambda: store.put(name, pages(size)), now
        case "group" if is_free or model.keeps[name]:
            keep = model.keeps[name] = rng.choice([1, 1, 2, 3])
            model.versions[name] = [now, *model.versions.get(name, ())][:keep]
            model.sizes[now] = size
            return lambda: store.put_group(name, {"w": pages(size)}, keep=keep), now
        case "link" if is_free and is_tensor:
            model.versions[name], model.keeps[name] = [storage], 0
            return lambda: store.link(name, store.get(other)), storage
        case "rename" if is_free and other:
            model.versions[name], model.keeps[name] = model.versions.pop(other), model.keeps[other]
            return lambda: store.rename(other, name), storage
        case "grow" if is_tensor:
            grown = model.sizes[storage] = model.sizes[storage] + 1
            return lambda: store.get(other).reserve_(grown * PAGE), storage
        case "read" if other:
            return lambda: store.read(other if is_tensor else f"{other}/w"), storage
        case "delete" if other:
            del model.versions[other]
            return lambda: store.delete_prefix(other), None
    return lambda: None, None


def change_a_limit(store, model, rng):
    prefix, size, evict = rng.choice(PREFIXES), rng.randint(0, 14), rng.random() < 0.7
    store.set_limit(prefix, size * PAGE if size else None, evict)
    model.limits[prefix] = size, evict
    if not size:
        del model.limits[prefix]
    elif evict:
        model.evict(prefix, None)


@pytest.mark.parametrize("seed", range(3))
def test_random_calls(directory, seed):
    rng, model, refusals = random.Random(seed), Model(), 0
    with tw.open(directory) as store:
        store.set_limit("unused/", 0, evict=True)  # uses are noted only while some limit evicts
        for now in range(1, 700):
            if rng.random() < 0.04 or now < 4:
                change_a_limit(store, model, rng)
            before = copy.deepcopy(model)
            call, storage = choose_call(store, model, rng, now)
            if model.fits(before, storage):
                call()
            else:
                model, refusals = before, refusals + 1
                with pytest.raises(tw.OutOfMemory):
                    call()
            model.last_use[storage] = now
            assert names(store) == sorted(model.versions), now
            accounts = {limit.prefix: limit.used for limit in store.limits()}
            assert accounts == {p: model.used(p) * PAGE for p in (*model.limits, "unused/")}, now
        assert refusals > 10
        assert fsck.check(insides_of(store)).repaired == []
