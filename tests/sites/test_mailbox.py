"""Plans, training and programs through a mailbox."""

import getpass
import shutil
import socket
import subprocess
import threading
import types
import urllib.parse

import numpy as np
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from plans import trial
from sites.helpers import audit, free_port, until
from sites.network import Network, estimates

import covey
from covey.sites import Refusal
from covey.sites.planned import running

WEIGHTED = """
[analyses.balance]
method = "propensity"
formula = "(arm == 'drug') ~ age + grade"
[analyses.weighted]
method = "table_one"
by = "arm"
weights = "balance"
[analyses.effect]
method = "cox"
formula = "arm"
time = "years"
event = "died"
weights = "balance"
"""
MIXED = """
[analyses.counts]
method = "glm"
formula = "visits ~ arm + age + (1 | site)"
family = "poisson"
"""


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return trial.write(trial.rows(), tmp_path_factory.mktemp("data"))


def assert_pooled(result, fit, names):
    positions = [fit.model.exog_names.index(name) for name in names]
    expected = np.column_stack([fit.params, fit.bse])[positions]
    assert_allclose(estimates(result), expected.ravel(), rtol=0, atol=1e-6)


def test_four_analyses_take_six_visits_and_equal_the_pooled_ones(tmp_path, data):
    network = Network(tmp_path, data, trial.VARIABLES + trial.FOUR)
    progress = network.finish()
    assert network.visits == progress.rounds + 1 <= 6 and not progress.failed
    rows = trial.rows().query("age >= 35")
    rows = rows.assign(
        drug=rows.arm.eq("drug") * 1.0, **{g: rows.grade.eq(g) * 1.0 for g in ("middle", "high")}
    )
    named = {"arm[T.drug]": "drug", "grade[T.middle]": "middle", "grade[T.high]": "high"}
    relapse, death = progress.analyses["relapse"], progress.analyses["death"]
    logit = smf.logit("relapsed ~ drug + age + middle + high", rows).fit(disp=False)
    assert_pooled(relapse, logit, [named.get(term, term) for term in relapse["terms"]])
    roles = {"status": rows.died.values, "strata": rows.site.values, "ties": "efron"}
    cox = smf.phreg("days ~ drug + age + middle + high", rows, **roles).fit()
    assert_pooled(death, cox, [named.get(term, term) for term in death["terms"]])
    assert progress.analyses["cohort"]["sizes"][0] == len(rows)
    page = (tmp_path / "results/report.html").read_text("utf-8")
    assert "Death from any cause" in page and "The rows stayed at the sites" in page
    again = network.run()
    assert again.done and estimates(again.analyses["death"]) == estimates(death)
    assert (tmp_path / "results/report.html").read_text("utf-8") == page


def test_twenty_analyses_take_as_many(tmp_path, data):
    others = (
        trial.FOUR.replace("[analyses.", f"[analyses.{n}").replace(
            "method", f'where = "age < {90 - 6 * n}"\nmethod'
        )
        for n in range(5)
    )
    network = Network(tmp_path, data, trial.VARIABLES + "".join(others))
    progress = network.finish()
    assert len(progress.analyses) == 20 and network.visits <= 6


@pytest.mark.parametrize(
    "analyses, visits", [(WEIGHTED, 10), (MIXED, 12)], ids=["weights", "mixed"]
)
def test_weights_and_mixed_models_take_few_visits(tmp_path, data, analyses, visits):
    network = Network(tmp_path, data, trial.VARIABLES + analyses)
    *_, (name, result) = network.finish().analyses.items()
    assert network.visits <= visits
    exact = covey.plans.run(tmp_path / "plan.toml", data, min_rows=0).analyses[name]
    assert_allclose(estimates(result), estimates(exact), rtol=0, atol=1e-5)


def test_files_can_be_carried_by_hand(tmp_path, data):
    network = Network(tmp_path, data, trial.VARIABLES + trial.RATES)
    network.box.mkdir()
    while not (progress := network.run()).done:
        for name in network.names:
            (own := tmp_path / f"{name}-box").mkdir(exist_ok=True)
            if progress.rounds or list(network.box.glob("*-hub-*")):
                shutil.copy(network.latest("hub"), own)
            shutil.copy(own / network.visit(name, mailbox=own).sent, network.box)
    simulated = covey.plans.run(tmp_path / "plan.toml", data)
    assert (
        progress.analyses["incidence"]
        .to_pandas()
        .equals(simulated.analyses["incidence"].to_pandas())
    )


def test_parties_can_keep_watching(tmp_path, data, monkeypatch):
    monkeypatch.setattr("covey.sites.transport.mailbox.visits._PAUSE", 0.05)
    network, stop = Network(tmp_path, data, trial.VARIABLES + trial.RATES), threading.Event()

    def watch(name):
        own = {
            "key": tmp_path / f"{name}.key",
            "data": data / f"{name}.csv",
            "state": network.state(name),
        }
        covey.sites.run_site(
            network.study.path, approve=network.study.digest, mailbox=network.box, stop=stop, **own
        )

    sites = [threading.Thread(target=watch, args=[name], daemon=True) for name in network.names]
    for site in sites:
        site.start()
    try:
        assert list(network.run(wait=True).analyses) == ["incidence"]
    finally:
        stop.set()
        for site in sites:
            site.join()


def test_waiting_does_no_work_until_a_file_arrives(tmp_path, data, monkeypatch):
    network = Network(tmp_path, data, trial.VARIABLES + trial.RATES)
    events, by_mailbox = [], running._by_mailbox

    def work(*arguments):
        events.append("work")
        return by_mailbox(*arguments)

    def sleep(_):
        events.append("sleep")
        if events[-5:] == ["sleep"] * 5:
            events.append("visit")
            network.all_visit()
        assert len(events) < 200

    clock = types.SimpleNamespace(sleep=sleep, monotonic=lambda: 0.0)
    monkeypatch.setattr(running, "_by_mailbox", work)
    monkeypatch.setattr(running, "time", clock)
    monkeypatch.setattr("covey.sites.transport.mailbox.folder.time", clock)
    assert network.run(wait=True).done
    assert events.count("work") <= 2 * events.count("visit")  # for the replies, and its own order


def test_staff_can_look_before_anything_leaves(tmp_path, data):
    network = Network(tmp_path, data, trial.VARIABLES + trial.RATES)
    network.advance()
    before = set(network.box.iterdir())
    uploads = len(audit(network.study, "north", "upload"))
    for _ in range(2):  # a second visit does not send it either
        held = network.visit("north", hold=_ == 0)
        assert held.sent is None and set(network.box.iterdir()) == before
    page = open(held.held, encoding="utf-8").read()  # noqa: SIM115
    own = trial.rows().query("site == 'north' and age >= 35")
    assert "incidence" in page and "Masked" in page and f">{len(own)}" in page.replace(", ", ">")
    assert len(audit(network.study, "north", "upload")) == uploads
    assert network.box / network.visit("north", release=True).sent not in before
    assert len(audit(network.study, "north", "upload")) > uploads
    assert network.finish().analyses["incidence"]


def test_a_release_sends_no_round_that_staff_have_not_seen(tmp_path, data):
    network = Network(tmp_path, data, trial.VARIABLES + trial.LOGISTIC)
    network.advance()
    network.visit("north", hold=True)
    assert network.visit("north", release=True).sent
    network.advance()
    again = network.visit("north", release=True)
    assert again.round == 2 and again.held and not again.sent
    assert network.visit("north", release=True).sent
    network.advance()
    network.visit("north", decline=True)
    assert network.visit("north", release=True).sent


def test_a_site_that_has_mended_its_fault_is_no_longer_blamed(tmp_path, data, caplog):
    network = Network(tmp_path, data, trial.VARIABLES + trial.RATES)
    with pytest.raises(FileNotFoundError):
        network.visit("north", data=tmp_path / "absent.csv")
    assert "absent.csv" in caplog.text and "Traceback" not in caplog.text
    assert list(network.run().declined) == ["north"]
    progress = network.advance()
    assert not progress.declined and not progress.notes


def test_a_forgotten_flag_does_not_lift_a_sites_limit(tmp_path, data):
    network = Network(tmp_path, data, trial.VARIABLES + trial.RATES)
    network.visit("north", min_rows=20)
    network.advance()
    assert network.finish().analyses["incidence"]["study"]["min_rows"] == 20


def test_sites_count_the_derived_values_that_cannot_be_computed(tmp_path, data):
    plan = trial.VARIABLES.replace("days / 365.25", "days / visits") + trial.RATES
    assert (
        "days / visits is not finite" in Network(tmp_path, data, plan).finish().failed["incidence"]
    )


def test_staff_hear_of_a_variable_that_they_lack_and_can_correct_their_table(tmp_path, data):
    network = Network(tmp_path, data, trial.VARIABLES + trial.RATES)
    wrong = trial.write(trial.rows().rename(columns={"arm": "drug"}), tmp_path / "wrong")
    with pytest.warns(UserWarning, match="no column 'arm'"):
        covey.sites.rehearse(
            network.study.path, key=tmp_path / "north.key", data=wrong / "north.csv"
        )
    with pytest.warns(UserWarning, match="no column 'arm'"):
        network.visit("north", data=wrong / "north.csv")
    assert "fewer than 3 sites" in network.finish().failed["incidence"]
    next(network.state("north").rglob("snapshot-*.arrow")).unlink()
    network.amend(restart=True)
    flow = network.finish().analyses["incidence"].flow
    assert flow.analysed == len(trial.rows().query("age >= 35"))


def test_a_site_that_declines_is_named_with_the_way_on(tmp_path):
    data = trial.write(trial.rows([*trial.SITES, "west"]), tmp_path / "data")
    network = Network(tmp_path, data, trial.VARIABLES + trial.RATES)
    network.advance()
    network.visit("west", hold=True)
    network.visit("west", decline=True)
    progress = network.advance()
    assert progress.waiting_for == list(progress.declined) == ["west"] and not progress.done
    assert "--remove west" in repr(progress)
    network.amend(remove=["west"])
    assert "with and without west" in " ".join(repr(covey.sites.protocol_of(network.study)).split())
    result = network.finish().analyses["incidence"]
    assert result["flow"]["analysed"] == len(
        trial.rows([*network.names, "west"]).query("site != 'west' and age >= 35")
    )
    assert "west" in (tmp_path / "results/report.html").read_text("utf-8")


@pytest.fixture
def sftp(tmp_path, need, system_program, monkeypatch):
    """The address of a folder on OpenSSH's server, on loopback."""
    need("paramiko")
    sshd, keygen = system_program("sshd", "/usr/sbin"), system_program("ssh-keygen", "/usr/bin")
    (keys := tmp_path / "home/.ssh").mkdir(parents=True)
    monkeypatch.setenv("HOME", str(keys.parent))
    monkeypatch.delenv("SSH_AUTH_SOCK", raising=False)
    for name in ("host", "id_ed25519"):
        subprocess.run([keygen, "-q", "-t", "ed25519", "-N", "", "-f", keys / name], check=True)
    port = free_port()
    (keys / "sshd").write_text(
        f"ListenAddress 127.0.0.1:{port}\nHostKey {keys}/host\nPidFile none\nStrictModes no\n"
        f"AuthorizedKeysFile {keys}/id_ed25519.pub\nSubsystem sftp internal-sftp\nUsePAM no\n"
    )
    if getpass.getuser() == "root":
        subprocess.run(["mkdir", "-p", "/run/sshd"], check=True)  # its privilege separation

    def is_up():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen(
        [sshd, "-D", "-e", "-f", keys / "sshd"], stderr=subprocess.DEVNULL
    ) as server:
        try:
            until(is_up)
            yield f"sftp://{getpass.getuser()}@127.0.0.1:{port}{tmp_path}/remote"
        finally:
            server.terminate()


@pytest.mark.slow
def test_a_mailbox_can_be_on_an_sftp_server(tmp_path, data, sftp):
    network = Network(tmp_path, data, trial.VARIABLES + trial.RATES, mailbox=sftp)
    progress = network.finish()
    assert len(list((tmp_path / "remote").iterdir())) == 3 + 4 * progress.rounds
    assert progress.analyses["incidence"]["flow"]["analysed"] == len(
        trial.rows().query("age >= 35")
    )


@pytest.mark.slow
def test_a_password_is_neither_shown_nor_sent_to_an_unknown_server(tmp_path, data, sftp):
    network = Network(
        tmp_path, data, trial.VARIABLES + trial.RATES, mailbox=sftp.replace("@", ":s3cret@")
    )
    with pytest.raises(covey.InputError, match="known_hosts") as raised:
        network.run()
    keys, port = tmp_path / "home/.ssh", urllib.parse.urlsplit(sftp).port
    (keys / "known_hosts").write_text(f"[127.0.0.1]:{port} {(keys / 'host.pub').read_text()}")
    assert network.run().waiting_for == trial.SITES
    assert "s3cret" not in str(raised.value)


PROGRAM = """
import numpy as np
import optax

import covey


def load(path):
    rows = covey.data.read_table(path).pooled().columns()
    x = np.float32(rows["age"])[:, None] / 100
    return covey.Dataset.from_tensor_slices({"x": x, "y": np.float32(rows["visits"])}).batch(50)


model = covey.learning.FunctionalModel(
    initial_weights={"w": np.zeros(1, np.float32)},
    predict_on_batch=lambda weights, x, training: x @ weights["w"],
    loss=lambda predicted, y: (predicted - y) ** 2,
    input_spec="<x=float32[?,1],y=float32[?]>",
)
process = covey.learning.build_scaffold(model, 0.1, num_clients=3)
ROWS = "<x=float32[?,1],y=float32[?]>*"


@covey.python_computation(ROWS, returns="float32")
def rows(data):
    return np.float32(sum(batch["y"].sum() for batch in data))


@covey.federated_computation(f"{{{ROWS}}}@CLIENTS")
def spread(data):
    own = covey.federated_map(rows, data)
    mean = covey.federated_broadcast(covey.federated_mean(own))
    return covey.federated_mean(covey.federated_map(lambda x, m: (x - m) ** 2, (own, mean)))
"""


@pytest.mark.slow
def test_a_program_trains_and_computes_through_it(tmp_path, data):
    (tmp_path / "main.py").write_text(PROGRAM)
    network = Network(tmp_path, data, program=tmp_path / "main.py")

    def job(sites):
        run = covey.program.train(
            sites.program.process, sites, rounds=3, directory=tmp_path / "run"
        )
        return run.weights, sites.program.spread(sites.datasets())

    weights, spread = network.repeat(job)
    program = {}
    exec(PROGRAM, program)
    clients = covey.data.ClientData.from_function(
        network.names, lambda name: program["load"](data / f"{name}.csv")
    )
    expected = covey.program.train(program["process"], clients, rounds=3).weights
    assert_allclose(weights["w"], expected["w"], 1e-5)
    assert spread == pytest.approx(trial.rows().groupby("site").visits.sum().var(ddof=0), 1e-5)


def test_open_questions_go_through_it(tmp_path, data):
    network = Network(tmp_path, data, questions=True)
    fit = network.repeat(lambda sites: covey.stats.glm(sites, "visits ~ age"))
    pooled = smf.ols("visits ~ age", trial.rows()).fit()
    assert_pooled(fit, pooled, ["Intercept", "age"])


def test_a_plan_is_not_run_by_connect(tmp_path, data):
    network = Network(tmp_path, data, trial.VARIABLES + trial.RATES)
    with pytest.raises(Refusal, match=r'(?s)\[analyses.glm\].*formula = "visits ~ age"'):
        network.repeat(lambda sites: covey.stats.glm(sites, "visits ~ age"))


MODELS = """
[analyses.columns]
method = "inspect"
[analyses.summary]
method = "stats"
select = ["age", "grade"]
[analyses.linear]
method = "train"
label = "relapsed"
select = ["age", "arm"]
rounds = 2
[analyses.trees]
method = "train"
label = "relapsed"
select = ["age", "arm"]
model = "trees"
rounds = 2
[analyses.private]
method = "train"
label = "arm"
select = ["age", "grade"]
rounds = 2
epsilon = 3
protect = "rows"
"""


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*(baseline|one by one)")
def test_a_plan_can_describe_columns_and_train_models(tmp_path, data, need):
    need("dp_accounting")
    network = Network(tmp_path, data, trial.VARIABLES + MODELS)
    progress = network.finish()
    simulated = covey.plans.run(tmp_path / "plan.toml", data)
    assert not progress.failed and not simulated.failed
    for name in ("linear", "trees"):
        found, expected = (each.analyses[name]["overall"] for each in (progress, simulated))
        assert found["loss"] == pytest.approx(expected["loss"], 1e-5)
        assert (
            len(covey.tabular.load(tmp_path / "results" / name).predict(data / "east.csv")) == 200
        )
    assert progress.analyses["private"]["privacy"]["epsilon"] <= 3
    assert covey.sites.read_audit(network.state("north")).private_steps
    page = (tmp_path / "results/report.html").read_text("utf-8")
    assert network.run().analyses.keys() == progress.analyses.keys()
    assert (tmp_path / "results/report.html").read_text("utf-8") == page
