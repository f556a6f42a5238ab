import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from browser import heights_of_curves, needs_chromium, opened
from runkit import SavedRun, format_number, read_metrics, write_report
from swarm_app.diagnosis import diagnose
from swarm_app.drawing import Animation, draw
from swarm_sim import ARENA, FIRST_RAY, Tick, Transport, TransportConfig
from swarm_sim.tick import GOAL_BEARING

SILENT = "def silent(observation):\n    return 0 * observation[:, 0]\n"


@pytest.mark.parametrize(
    ("step", "r2", "spread", "said"),
    [(9, 0.8, 0.15, None), (9, 0.01, 0.001, "is flat"), (9, -0.3, 0.15, "no better than a constant"), (0, 0, 0, None)],
)
def test_diagnosis_judges_the_trained_predictor(step, r2, spread, said):
    row = {"step": step, "gsp/r2": r2, "gsp/prediction_std": spread, "gsp/label_std": 0.2}
    assert [said in warning for warning in diagnose(SavedRun(Path(), {}, {}, [row]))] == [True] * bool(said)


def test_diagnosis_does_not_blame_the_predictor_for_a_payload_that_hardly_turns():
    row = {"step": 9, "gsp/r2": -0.3, "gsp/prediction_std": 0.04, "gsp/label_std": 0.05}
    assert [len(diagnose(SavedRun(Path(), {"gsp_min_max_action": bound}, {}, [row]))) for bound in (1, 0.1)] == [0, 1]


def test_reports_are_redrawn_as_the_run_drew_them(cli, copy_of_run):
    copy_of_run("run")
    report = Path("run/report.html")
    before = report.read_text()
    report.unlink()
    assert cli("report", "run")[0] == 0
    assert report.read_text() == before

    shutil.rmtree("run/checkpoints")
    assert cli("report", "run")[0] == 0
    assert ("Trajectories" in before, "Trajectories" in report.read_text()) == (True, False)


@needs_chromium
def test_reports_warn_animate_and_compare_in_a_browser(cli, quick):
    Path("parts.py").write_text(SILENT)
    assert "warning: The predictor is flat" in cli(*quick, "--custom-message", "parts.py:silent", "--save", "mute")[2]
    cli(*quick, "--no-gsp", "--save", "plain")
    with opened("mute/report.html") as page:
        assert page.get_by_role("alert").inner_text().startswith("The predictor is flat")
        drawing = page.locator("section", has_text="A held-out episode").locator(".close-up svg")
        frames = set()
        for seconds in (0, 0.5):
            drawing.evaluate("(svg, time) => { svg.pauseAnimations(); svg.setCurrentTime(time) }", seconds)
            frames.add(drawing.screenshot())
        assert len(frames) == 2

    Path("parts.py").unlink()
    code, _, log = cli("report", "mute", "plain")
    assert (code, "mute: the report has no episodes" in log) == (0, True)
    with opened("comparison.html") as page:
        assert page.get_by_role("alert").inner_text().startswith("mute: The predictor is flat")
        assert max(heights_of_curves(page)) > 50


@needs_chromium
def test_sweep_report_shows_every_column_on_a_desk(cli):
    shutil.copytree(Path(__file__).parents[2] / "docs/results/gsp-study", "sweep")
    assert cli("report", "sweep")[0] == 0
    with opened("sweep/report.html") as page:
        tables = page.locator("section", has_text="Test: as trained").locator(".table")
        assert tables.evaluate_all("tables => tables.map(table => table.scrollWidth - table.clientWidth)") == [0, 0]


def result_of(run):
    """The report's opening sentence, the rows of its table, and the reference labels of each curve that has any."""
    page = Path(run, "report.html").read_text()
    lead = re.search(r'</h1>\s*<section class="lead">(.*?)</section>', page, re.DOTALL)[1]
    rows = [re.findall(">([^<]+)<", row) for row in re.findall("<tr>(<td.*?)</tr>", lead)]
    labels = {
        re.search("<span>(.*?)<", figure)[1]: dict(re.findall(r">(\w+) <tspan[^>]*>[↑↓ ]*([^<]+)", figure))
        for figure in page.split("<figure>")[1:]
    }
    return re.search("<p>(.*?)</p>", lead)[1], rows, {name: each for name, each in labels.items() if each}


def test_report_leads_with_the_scores_that_the_baselines_get_alone(cli, copy_of_run):
    flags = ("--max-ticks", 1500)
    copy_of_run("run", *flags)
    scores = {"trained": read_metrics("run")[-1]}
    for name in ("scripted", "random"):
        scores[name] = json.loads(cli("--eval-episodes", 3, *flags, "--eval-only", "--baseline", name)[1])
    sentence, rows, labels = result_of("run")
    assert sentence == (
        f"The trained policy succeeded in {100 * scores['trained']['eval/success_rate']:.3g}% of 3 held-out episodes, "
        "against 100% for the scripted policy and 0% for the random policy."
    )
    names = ("eval/success_rate", "eval/return", "eval/steps")
    assert rows == [[policy, *(format_number(scores[policy][name]) for name in names)] for policy in scores]
    assert labels == {
        name: {policy: format_number(scores[policy][name]) for policy in ("scripted", "random")} for name in names
    }


def test_report_of_another_task_has_the_random_baseline(cli):
    task = ("--simulator", "CartPole-v1", "--eval-episodes", 2)
    assert cli(*task, "--num-steps", 64, "--num-worlds", 2, "--mem-size", 1000, "--save", "run")[0] == 0
    trained = format_number(read_metrics("run")[-1]["eval/return"])
    random = format_number(json.loads(cli(*task, "--eval-only", "--baseline", "random")[1])["eval/return"])
    sentence, rows, labels = result_of("run")
    assert sentence == (
        f"The trained policy had a mean return of {trained} over 2 held-out episodes, "
        f"against {random} for the random policy."
    )
    assert [row[:2] for row in rows] == [["trained", trained], ["random", random]]
    assert labels["eval/return"] == {"random": random}


def test_report_of_a_baseline_shows_its_episodes_and_is_redrawn(cli):
    assert cli("--eval-only", "--baseline", "scripted", "--eval-episodes", 1, "--save", "run")[0] == 0
    sentence = "The scripted policy succeeded in 100% of 1 held-out episode, against 0% for the random policy."
    assert result_of("run")[0] == sentence
    before = Path("run/report.html").read_text()
    assert "reached the goal in" in before
    assert cli("report", "run")[0] == 0
    assert Path("run/report.html").read_text() == before


OBSTACLE = np.array([-2.7, 0.6])


def played(robots, steps, **settings):
    """Random moves beside an obstacle, with robot 1 failing on tick 6: the layout, ticks and true headings."""
    simulator = Transport(TransportConfig(num_robots=robots, num_obstacles=1, **settings), 1)
    simulator.reset(0)
    scene = {"payload": (-4, 0, 0.3), "obstacles": [OBSTACLE if robots < 20 else (-1.2, 0)]}
    ticks = [simulator.place(0, **scene, fail_ticks=np.where(np.arange(robots) == 1, 5, -1))]
    headings, rng = [simulator.headings[0]], np.random.default_rng(0)
    for _ in range(steps):
        ticks.append(simulator.step(rng.integers(simulator.action_count, size=(1, robots))))
        headings.append(simulator.headings[0])
    return simulator.layout(0), [Tick._make(array[0] for array in tick) for tick in ticks], np.array(headings)


def ray_ends(path):
    return np.array(re.findall(r"l(\S+) (\S+?)z", path), float).reshape(-1, 2) / 100


def test_animation_rays_end_on_the_obstacle_that_they_hit():
    layout, ticks, _ = played(4, 40)
    hits = 0
    for index, robot in enumerate(Animation.of(layout, ticks).robots):
        for frame, tick in enumerate(ticks):
            ends = ray_ends([path for start, path in robot.rays if start <= frame / 40][-1])
            assert len(ends) == np.count_nonzero(tick.observation[index, FIRST_RAY:])
            distances = np.linalg.norm(tick.robot_states[index, :2] + ends - OBSTACLE, axis=1)
            assert distances == pytest.approx(ARENA.obstacle_radius, abs=0.01)
            hits += len(ends)
    assert hits > 100


def test_animation_shows_true_headings_and_the_goal_at_the_sensed_bearing():
    layout, ticks, headings = played(4, 20, bearing_noise=10, bearing_bias=30)
    shown = Animation.of(layout, ticks)
    bearings = np.hstack([robot.goal - robot.heading for robot in shown.robots])
    sensed = np.array([tick.observation[:, GOAL_BEARING] for tick in ticks])
    assert np.abs((bearings - sensed + 180) % 360 - 180).max() < 0.01
    drawn = np.radians(np.hstack([robot.heading for robot in shown.robots]))
    assert np.exp(1j * drawn) == pytest.approx(np.exp(1j * headings), abs=1e-5)


def test_drawings_show_the_course_and_a_goal_arrow_only_on_informed_robots():
    course = {"walls": [(1, -2, 2, 3)], "wall_thickness": 0.4, "goal_x": 6, "goal_y": -1, "goal_radius": 0.5}
    animation, paths = draw([played(4, 3, informed_robots=1, force_sensor=True, **course)[:2]])
    assert animation.html.count('class="goal" d="M0 0') == 1
    assert re.search(r'd="M1.00,-2.00 2.00,3.00"[^>]* stroke-width="0.4"', paths.html)
    assert 'cx="6.0" cy="-1.0" r="0.5"' in paths.html


def test_animation_stays_small_when_64_robots_sense_each_other():
    layout, ticks, _ = played(64, 300, prox_filter_angle_deg=0)
    assert np.count_nonzero(ticks[-1].observation[:, FIRST_RAY:]) > 500
    assert len(draw([(layout, ticks)])[0].html) < 500_000


def test_drawings_take_teams_of_different_sizes_and_a_single_tick():
    animation, paths = draw([played(3, 0)[:2], played(7, 9)[:2]])
    assert animation.html.count('class="robot"') == 3
    assert [figure.count("<polyline") - 1 for figure in paths.html.split("<figure>")[1:]] == [3, 7]


# Each robot's place, heading and goal arrow in the frame of the arena's scenery, and what is visible of it.
READ_ROBOTS = """(svg, time) => {
    svg.pauseAnimations();
    svg.setCurrentTime(time);
    const arena = svg.querySelector("rect").getCTM().inverse();
    return [...svg.querySelectorAll(".robot")].map(robot => {
        const pose = name => arena.multiply(robot.querySelector(name).getCTM());
        const angle = name => Math.atan2(pose(name).b, pose(name).a);
        const shown = [...robot.querySelectorAll("[class]")].filter(e => getComputedStyle(e).visibility == "visible");
        return {
            place: [pose(".body").e, pose(".body").f], heading: angle(".heading"), goal: angle(".goal"),
            shown: shown.map(e => e.getAttribute("class")), length: robot.querySelector(".rays").getTotalLength(),
        };
    });
}"""


@needs_chromium
def test_animation_matches_the_simulator_in_a_browser():
    layout, ticks, headings = played(4, 40)
    write_report("page.html", title="Run", summary={}, sections=draw([(layout, ticks)]))
    with opened("page.html") as page:
        for frame in (0, 5, 6, 23, 39):
            tick, robots = ticks[frame], page.locator(".close-up svg").evaluate(READ_ROBOTS, frame / 2)
            assert tick.alive.tolist() == [True, frame < 6, True, True]
            for index, robot in enumerate(robots):
                place, readings = tick.robot_states[index, :2], tick.observation[index, FIRST_RAY:]
                assert robot["place"] == pytest.approx(place, abs=0.01)
                assert robot["shown"] == (["rays", "goal", "body", "heading"] if tick.alive[index] else ["failed"])
                x, y = ARENA.goal - place
                errors = [robot["heading"] - headings[frame, index], robot["goal"] - np.arctan2(y, x)]
                assert np.abs(np.angle(np.exp(1j * np.array(errors)))).max() < 0.01
                # A reading is about a centimetre over the range, and each ray is drawn out and back.
                centimetres = 1.005 / readings[readings > 0] + 100 * ARENA.robot_radius
                assert robot["length"] == pytest.approx(2 * centimetres.sum(), rel=0.02)
