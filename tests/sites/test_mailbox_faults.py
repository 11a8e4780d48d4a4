"""What can go wrong with a mailbox and its parties. The results stay the same."""

import collections
import contextlib
import random
import shutil

import pytest
from plans import trial
from sites.network import Network, estimates

import covey
from covey.formats import files
from covey.sites import Refusal, fixed_point, keys, masks
from covey.sites.transport.mailbox import envelopes, folder, letters

PLAN = trial.VARIABLES + trial.LOGISTIC


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    scratch = tmp_path_factory.mktemp("clean")
    return estimates(
        Network(scratch, trial.write(trial.rows(), scratch / "data"), PLAN)
        .finish()
        .analyses["relapse"]
    )


@pytest.fixture
def network(tmp_path, monkeypatch):
    """It checks that no mask hides two different values."""
    hidden, among, encode = (
        collections.defaultdict(set),
        masks.Masks.among,
        fixed_point.Layout.encode,
    )

    def named(self, cohort, *context):
        mask = among(self, cohort, *context)
        mask.name = self.offer["key"], context
        return mask

    def noted(self, terms, magnitudes, mask, *more):
        hidden[mask.name].add(b"".join(term.tobytes() for term in terms))
        return encode(self, terms, magnitudes, mask, *more)

    monkeypatch.setattr(masks.Masks, "among", named)
    monkeypatch.setattr(fixed_point.Layout, "encode", noted)
    yield Network(tmp_path, trial.write(trial.rows(), tmp_path / "data"), PLAN)
    assert all(len(values) == 1 for values in hidden.values())


def result(network):
    return estimates(network.finish().analyses["relapse"])


class Killed(BaseException):
    pass


@pytest.mark.parametrize("seed", range(3))
def test_any_party_may_be_killed_at_any_write(network, expected, monkeypatch, seed):
    rng, kills = random.Random(seed), []

    def mortal(write):
        def written(*arguments, **keywords):
            if rng.random() < 0.12:
                kills.append(write(*arguments, **keywords) if rng.random() < 0.5 else None)
                raise Killed
            return write(*arguments, **keywords)

        return written

    monkeypatch.setattr(files, "write", mortal(files.write))
    monkeypatch.setattr(folder.Mailbox, "write", mortal(folder.Mailbox.write))
    for _ in range(100):
        for name in network.names:
            with contextlib.suppress(Killed):
                network.visit(name)
        with contextlib.suppress(Killed):
            if (progress := network.run()).done:
                break
    assert len(kills) > 5 and estimates(progress.analyses["relapse"]) == expected
    assert all(covey.sites.read_audit(network.state(name)).intact for name in network.names)
    replies = collections.Counter(
        path.name.rpartition("-")[0] for path in network.box.glob("*.covey")
    )
    assert set(replies.values()) == {1}


def test_a_second_visit_sends_nothing(network, expected):
    network.advance()
    network.all_visit()
    before = {path.name: path.read_bytes() for path in network.box.iterdir()}
    assert [visit.sent for visit in network.all_visit()] == [None] * 3
    assert before == {path.name: path.read_bytes() for path in network.box.iterdir()}
    assert result(network) == expected


def flip(path, at):
    content = bytearray(path.read_bytes())
    content[at] ^= 1
    path.write_bytes(content)


def oversize(path):
    with path.open("r+b") as file:
        file.truncate(letters.LARGEST + 1)


FAULTS = {
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:-9]),
    "It is cut short": lambda path: path.write_bytes(b""),
    "altered": lambda path: flip(path, -5),
    "sign": lambda path: flip(path, 20),
    "grown": lambda path: path.write_bytes(path.read_bytes() + b"\n"),
    "the limit": oversize,
}


@pytest.mark.parametrize("words", FAULTS)
def test_a_damaged_file_is_named_and_its_sender_replaces_it(network, expected, words):
    network.advance()
    FAULTS[words](order := network.latest("hub"))
    visit = network.visit("north")
    assert (
        visit.sent is None
        and f"{order.name}, from hub" in visit.notes[0]
        and words in visit.notes[0]
    )
    network.run()
    network.all_visit()
    FAULTS[words](reply := network.latest("north"))
    progress = network.run()
    assert progress.waiting_for == ["north"]
    assert f"{reply.name}, from north" in progress.notes[0] and words in progress.notes[0]
    assert result(network) == expected


def test_missing_repeated_and_foreign_files_are_named(network, expected, tmp_path):
    (elsewhere := tmp_path / "other").mkdir()
    other = Network(elsewhere, network.data, PLAN)
    other.all_visit()
    network.advance()
    first = network.latest("south")
    network.all_visit()
    network.latest("south").unlink()
    reply = network.latest("north")
    copy = shutil.copy(reply, reply.with_stem(f"{reply.stem} (conflicted copy 2027-01-05)"))
    foreign = shutil.copy(other.latest("east"), network.box)
    renamed = shutil.copy(first, first.with_name(first.name.replace("-00000-", "-00001-")))
    progress = network.run()
    notes = "\n".join(progress.notes)
    assert progress.waiting_for == ["south"] and "-00001-south-*.covey from south" in notes
    assert f"{copy.name}, from north, is not used. It repeats" in notes
    assert f"{foreign.rpartition('/')[2]}, from east, is not used. It is of another study" in notes
    assert f"{renamed.name}, from south, is not used. It is out of order" in notes
    assert result(network) == expected


@pytest.mark.parametrize("seed", range(3))
def test_files_may_be_late_dropped_and_repeated(network, expected, tmp_path, seed):
    rng = random.Random(seed)
    boxes = {name: tmp_path / f"{name}-box" for name in ("hub", *network.names)}
    for box in boxes.values():
        box.mkdir()
    for step in range(200):
        for name in rng.sample(network.names, 3):
            network.visit(name, mailbox=boxes[name])
        if (progress := network.run(mailbox=boxes["hub"])).done:
            break
        every = [
            path for box in boxes.values() for path in box.iterdir() if "copy" not in path.name
        ]
        for path, content in [(path, path.read_bytes()) for path in rng.sample(every, len(every))]:
            target = rng.choice(list(boxes.values())) / path.name
            target = target.with_stem(f"{path.stem} copy {step}") if rng.random() < 0.05 else target
            target.write_bytes(
                content[: rng.randrange(len(content))] if rng.random() < 0.05 else content
            )
            if rng.random() < 0.05:
                path.unlink(missing_ok=True)
        for name in network.names if step % 2 else ():
            for source, target in ((name, "hub"), ("hub", name)):
                for path in boxes[source].glob(f"*-{source}-????????.covey"):
                    shutil.copy(path, boxes[target])
    assert estimates(progress.analyses["relapse"]) == expected


def test_the_decoder_refuses_any_bytes(network):
    network.advance()
    network.all_visit()
    hub = keys.Key.read(network.key)
    post = letters.Post(network.study, hub, folder.Mailbox(network.box))
    path, rng = network.latest("north"), random.Random(0)
    whole = path.read_bytes()

    def mutated(content):
        start = rng.randrange(min(len(content), rng.choice([100, 400, 10**6])))
        return (
            content[:start] + rng.randbytes(rng.randrange(4)) + content[start + rng.randint(1, 3) :]
        )

    (letter,) = post.letters(["north"], 1)
    for _ in range(500):
        path.write_bytes(changed := mutated(whole))
        for found in post.letters(["north"], 1) if changed != whole else ():
            with pytest.raises(Refusal):
                post.read(found, hub.mailbox_key(), letters.Reply)
        with pytest.raises(Refusal):  # as if a party had signed it
            envelopes.unseal(mutated(whole[letter.start :]), "hub", hub.mailbox_key(), b"")


def test_the_snapshot_answers_when_the_data_changes(network, expected):
    network.advance()
    trial.write(trial.rows(seed=1), network.data)
    network.advance()
    (network.data / "north.csv").unlink()
    assert result(network) == expected


def test_a_site_may_lose_its_state(network, expected):
    network.advance(3)
    shutil.rmtree(network.state("north"))
    with pytest.warns(match="older than its replies"):
        assert "north had lost the key for round 3" in network.advance().notes[-1]
    assert result(network) == expected


def test_a_lost_snapshot_of_other_rows_takes_an_amendment(network, tmp_path):
    network.advance(3)
    shutil.rmtree(network.state("north"))
    trial.rows(seed=1).query("site == 'north'").to_csv(network.data / "north.csv")
    with pytest.warns(match="older than its replies"):
        progress = network.advance()
    assert progress.waiting_for == ["north"] and "--restart" in progress.notes[0]
    network.amend(restart=True)
    simulated = covey.plans.run(tmp_path / "plan.toml", network.data).analyses["relapse"]
    assert result(network) == pytest.approx(estimates(simulated), 1e-9)


@pytest.mark.filterwarnings("ignore:.*older than its replies")
@pytest.mark.parametrize("party", ["north", "hub"])
@pytest.mark.parametrize("visits, has_run", [(1, False), (1, True), (2, True)])
def test_a_state_may_come_from_an_older_backup(network, expected, tmp_path, party, visits, has_run):
    network.advance(2)
    shutil.copytree(network.state(party), tmp_path / "backup")
    for _ in range(visits):
        network.all_visit()
        if has_run:
            network.run()
    shutil.rmtree(network.state(party))
    shutil.copytree(tmp_path / "backup", network.state(party))
    assert result(network) == expected


def test_the_coordinator_may_lose_its_state(network, expected):
    network.advance(3)
    shutil.rmtree(network.state("hub"))
    assert result(network) == expected


def test_whoever_reads_the_mailbox_learns_no_name_or_formula(network):
    network.finish()
    everything = b"".join(path.read_bytes() for path in network.box.iterdir())
    for word in (
        b"relapse",
        b"grade",
        b"placebo",
        b"float64",
        b"binomial",
        b"min_rows",
        b"planned",
    ):
        assert word not in everything
    post = letters.Post(
        network.study,
        north := keys.Key.read(network.folder / "north.key"),
        folder.Mailbox(network.box),
    )
    for letter in post.letters(["hub", "east"], 0):  # not even with a site's lasting key
        with pytest.raises(envelopes.NotForUs):
            post.read(letter, north.mailbox_key(), letters.Reply)


def test_what_a_party_keeps_is_its_owners_alone(network):
    network.advance(2)
    for name in ("hub", "north"):
        (own,) = (path.parent for path in network.state(name).rglob("mailbox.json"))
        assert (
            own.stat().st_mode & 0o077 == 0 and (own / "mailbox.json").stat().st_mode & 0o077 == 0
        )
