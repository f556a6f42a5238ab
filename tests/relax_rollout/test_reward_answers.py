"""Answers as models write them, against labels as data sets spell them. A case is (response, label, score)."""

import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from relax_rollout.rewards.algebra import checked_algebra
from relax_rollout.rewards.rules import RULES


def credit(rm_type, response, label, prompt=""):
    rule = RULES[rm_type.removeprefix("boxed_")]
    rule = rule.boxed() if rm_type.startswith("boxed_") else rule
    algebra = [checked_algebra()] if rule.uses_algebra else []
    return rule.credit(rule.read(prompt, response), rule.expected(label), *algebra)


def misgraded(rm_type, cases):
    return [case for case in cases if credit(rm_type, *case[:2]) != pytest.approx(case[2])]


# Each is (the contents of the box, the label, the score).
VALUES = {
    "scientific notation": [
        (r"7.1 \times 10^{9}", "7.1e9", 1),
        (r"4 \times 10^{-6}", r"which gives $\boxed{4e-6}$ s", 1),
        ("7.1e9", r"7.1 \times 10^{9}", 1),
        (r"71\cdot10^8 \,\mathrm{m/s^{2}}", 7.1e9, 1),
        ("2.5 \u00d7 10\u207b\u00b3", "0.0025", 1),
        ("5.2E+31", 5.2e31, 1),
        ("10^{-4}", "1e-4", 1),
        (r"7.1 \times 10^{8}", "7.1e9", 0),
        ("2e - 1", r"-1 + 2\mathrm{e}", 1),
    ],
    "small and large numbers": [
        (r"\frac{1}{7^{40}}", r"\frac{1}{7^{45}}", 0),
        (r"\frac{1}{49^{20}}", "7^{-40}", 1),
        (r"9.1 \times 10^{-31}", r"1.7 \times 10^{-27}", 0),
        ("0.00000004", "0.00000002", 0),
        ("0", "1e-12", 0),
        (r"\pi \cdot 10^{-30}", r"e \cdot 10^{-30}", 0),
        (r"10^{-20} x", r"2 \cdot 10^{-20} x", 0),
        (r"y = 10^{-20}", r"y = 2 \cdot 10^{-20}", 0),
        (r"2y = 10^{-20} x", r"y = 10^{-20} x", 0),
        (r"(1, 2^{-70})", r"(1, 2^{-71})", 0),
        ("3^{500} + 1", "3^{500}", 0),
    ],
    "letters in order": [("QPR", "PQR", 0), ("pqr", "PQR", 1), ("TTH", "THT", 0), ("yx", "xy", 1), ("RI", "IR", 1)],
    "powers of units": [
        (r"8 \text{ m}^2", r"8 \text{ m}^3", 0),
        (r"8 \text{ km/h}", r"8 \text{ km/h}^{2}", 0),
        (r"8\,\mathrm{m\,s^{-2}}", r"8 \text{ m/s}^2", 1),
        (r"2^3 \text{ m}", r"8 \text{ m}", 1),
        (r"8 \text{ m}^2", "8", 1),
    ],
    "commands without braces": [(r"\binom63", "20", 1), (r"\dbinom 6 2", "20", 0)],
    "rounding": [
        ("0.142857", r"\frac17", 1),
        ("0.14", r"\frac17", 0),
        (r"\sqrt{3}", 3**0.5, 1),
        ("1.732051", r"\sqrt3", 1),
        ("1.732", r"\sqrt3", 0),
        ("0.6", 0.2 * 3, 1),
        ("0.2345678", "0.2345679", 0),
        (r"0.1\overline{6}", "1/6", 1),
        (r"\frac{2}{3} \approx 0.67", r"\frac23", 1),
    ],
    "bases": [
        ("24_8", "24_6", 0),
        ("24_{6}", "24_6", 1),
        ("24", "24_6", 1),
        ("16", "24_6", 0),
        ("1B_{12}", "1B_{16}", 0),
        ("(24_8, 1)", "(24_6, 1)", 0),
    ],
    "percentages": [
        ("60", r"60\%", 1),
        (r"60\%", "60", 1),
        (r"60\%", "0.6", 1),
        (r"60.0\%", r"60\%", 1),
        (r"12.5 \text{ percent}", "12.5%", 1),
        (r"\frac{1}{8}", r"12.5\%", 1),
        (r"66\frac{2}{3}\%", r"\frac{2}{3}", 1),
        (r"10\% \cdot 70", "7", 1),
        (r"0.6\%", r"60\%", 0),
        (r"61\%", r"60\%", 0),
        (r"60\%", "6000", 0),
    ],
    "digit groups": [
        (r"47\,208", "47208", 1),
        (r"47\,208", "255", 0),
        (r"47\,208", "208", 0),
        (r"1{,}047{,}208", r"1,\!047,\!208", 1),
        (r"\$47,208.00", 47208, 1),
        (r"\frac{1,000}{3}", "1000/3", 1),
        ("47, 208", "47208", 0),
        ("208,208", "208", 0),
        ("240, 120", "120,240", 1),
        ("(4, 150, 151)", "(4,150,151)", 1),
        ("4 3", "7", 0),
        ("4(3)", "7", 0),
        ("4(3)", "12", 1),
        ("2 1/2", "2.5", 1),
        (r"3\binom{4}{2}", "18", 1),
    ],
    "units": [
        (r"14 \text{ cm}^2", "14", 1),
        ("14", r"14\mbox{ square inches}", 1),
        ("14 marbles", "14", 1),
        ("14 m", "14", 1),
        (r"14 \text{ centimeters}", r"14\text{ cm}", 1),
        (r"14 \text{ km}", r"14\text{ cm}", 0),
        (r"75^\circ", r"75 \text{ degrees}", 1),
        (r"\cos 60^\circ", "0.5", 1),
        (r"3 \text{ million}", "3000000", 1),
        ("14", "14m", 0),
        (r"\frac{1}{k}", r"\frac{1}{k} t", 0),
        (r"7:15 \text{ a.m.}", r"\text{7:15 a.m.}", 1),
        (r"7:15 \text{ p.m.}", r"\text{7:15 a.m.}", 0),
        ("3:10", "6:20", 0),
    ],
    "hedges in one box": [
        (r"8 \text{ or } 9", "8", 0),
        (r"8 \text{ or maybe 9}", "8", 0),
        (r"8 \text{ or more}", "8", 0),
        (r"8 \text{ unless it is } \frac{1}{2}", "8", 0),
        (r"\text{not } 8", "8", 0),
        (r"\pm 8", "8", 0),
        (r"x \ge 8", "8", 0),
        ("7, 8, 9", "7, 8", 0),
    ],
    "lists and tuples": [
        ("9, -2", "$-2$,$9$", 1),
        (r"x = 9 \text{ or } x = -2", "-2, 9", 1),
        (r"\{9, -2\}", "-2, 9", 1),
        (r"2 \pm \sqrt{3}", r"2-\sqrt3, 2+\sqrt3", 1),
        ("9", "-2, 9", 0),
        ("1, 2, 2", "1, 1, 2", 0),
        ("(5, 1), (2, 3)", ["$(2,3),(5,1)$"], 1),
        ("(1, 5), (2, 3)", "(2,3),(5,1)", 0),
        ("a = 2, b = 3", "(2,3)", 1),
        ("b = 3, a = 2", "a=2, b=3", 1),
        ("a = 3, b = 2", "a=2, b=3", 0),
        ("3, 2", "a=2, b=3", 0),
        (r"\begin{bmatrix} 0.5 \\ 2 \end{bmatrix}", r"\begin{pmatrix} 1/2 \\ 2 \end{pmatrix}", 1),
        (r"\begin{bmatrix} 2 \\ 0.5 \end{bmatrix}", r"\begin{pmatrix} 1/2 \\ 2 \end{pmatrix}", 0),
    ],
    "intervals and relations": [
        (r"2 < x \leq 5", "(2, 5]", 1),
        (r"2 < x < 5", "(2, 5]", 0),
        (r"x < 0 \text{ or } x \geq 4", r"(-\infty, 0) \cup [4, +\infty)", 1),
        (r"\mathbb{R} \setminus \{3\}", r"(-\infty, 3) \cup (3, \infty)", 1),
        (r"x^2 < 4", "(-2, 2)", 0),
        ("2, 5", "2 < x < 5", 0),
        (r"3 \le k", r"k \geqslant 3", 1),
        ("3x - y + 1 = 0", "y = 3x + 1", 1),
        ("3x - y + 2 = 0", "y = 3x + 1", 0),
        ("1 + 3x", "f(x)=3 x+1", 1),
        ("5", "2x + y = 5", 0),
        ("1 = 1", r"\cos \pi = -1", 0),
        ("y = 5", "x = 5", 0),
    ],
    "expressions": [
        (r"\frac{1}{1+i}", r"\frac{1-i}{2}", 1),
        (r"\sqrt[3]{-27}", "-3", 1),
        (r"\log_2 32", "5", 1),
        (r"\sin 2t", r"2 \sin t \cos t", 1),
        ("|x|", "x", 0),
        ("r - R", "R - r", 0),
        (r"\frac{n}{2}", r"\frac{N}{2}", 1),
        (r"\gamma + \gamma", r"2\gamma", 1),
        (r"\frac{E_1}{2}", "0.5 E_{1}", 1),
        ("sqrt(12)", r"2\sqrt{3}", 1),
        ("-0.25", "-1./4", 1),
        (r"\frac{1}{0}", r"\infty", 0),
        (r"\{1\} + [2, 3)", "4", 0),
    ],
    "words": [
        (r"\text{Odd}", "odd", 1),
        (r"\text{listen}", "silent", 0),
        (r"\textbf{(D) } 17", "17", 1),
        (r"\text{(D)}", "D", 1),
        (r"\text{(D) or (E)}", "D", 0),
    ],
    "list labels": [
        ("15", ["15"], 1),
        ("15", "['$15$']", 1),
        ("0.2", ["1/4", "1/5"], 1),
        ("0.2, 0.25", ["1/4", "1/5"], 0),
        ("1", "[1, 2]", 0),
    ],
}


@pytest.mark.parametrize("kind", VALUES)
def test_answers_math_compares_values(kind):
    assert misgraded("math", [(rf"So \boxed{{{answer}}}.", *rest) for answer, *rest in VALUES[kind]]) == []


RESPONSES = {
    "math": [
        (r"<think>Is it \boxed{3}? I doubt it.</think>The answer is 4.", 3, 0),
        (r"<think>It is \boxed{3}.</think>The answer is 3.", 3, 1),
        (r"We get \boxed{3}, in \boxed{} as asked.", 3, 1),
        (r"We get \boxed{3}, with \boxed around it.", 3, 1),
        (r"We get \boxed{3}. Put it in \boxed{...} or \boxed{\text{your answer}}.", 3, 1),
        (r"\boxed{\boxed{3}}", 3, 1),
        (r"It is $\boxed{45}\%$.", 0.45, 1),
        (r"The zeros are \boxed{-1} and \boxed{8}.", "8, -1", 1),
        (r"The zeros are $x = \boxed{-1}$ and $x = \boxed{8}$.", 8, 0),
        (r"One zero is \boxed{-1}, and the other one is \boxed{8}.", "-1, 8", 1),
        (r"A side is \boxed{2}, so the perimeter is \boxed{8}.", 8, 1),
        (r"\boxed{2} and \boxed{2}", "2, 2", 1),
        (r"Either \boxed{7} or \boxed{8}.", 8, 0),
        (r"Either \boxed{7} or \boxed{8}.", 7, 0),
        (r"\boxed{7} or \boxed{8} or \boxed{8}", 8, 0),
        (r"\[\boxed{7}\] Alternatively, it is \[\boxed{8}\]", 8, 0),
        ("\\boxed{7}\n\\boxed{8}", 8, 0),
        (r"\boxed{0.5} or \boxed{\frac12}", "1/2", 1),
        (r"It is \boxed{8}, not \boxed{7}.", 8, 1),
        (r"Thus \boxed{7}. Hold on, I dropped a term. We get \boxed{8}.", 8, 1),
        (r"Thus \boxed{7}. Hold on, I dropped a term. We get \boxed{8}.", 7, 0),
        (r"\boxed{7}. Wait, \boxed{8}.", "7, 8", 0),
        (r"\boxed{7}</think>\boxed{8}", 8, 1),
        (r"\boxed{\sqrt{8", 8, 0),
        (r"Final Answer: The final answer is $\frac{3}{4}$. I hope it is correct.", 0.75, 1),
        ("The final answer is 7 or 8.", 8, 0),
        ("The final answer is not 8.", 8, 0),
        ("We add 8.", 8, 0),
        (r"The tax is \boxed{80}. The final answer is $1,080$.", 1080, 1),
        (r"The tax is \boxed{80}. The final answer is $1,080$.", 80, 0),
        (r"We get \boxed{\frac13}. The final answer is about 0.33.", "1/3", 1),
    ],
    "boxed_math": [("The final answer is 8.", 8, 0), (r"\boxed{1} and \boxed{8}", "1,8", 1)],
    "dapo": [
        ("## Final Answer:\n\n$$\n\\boxed{58}\n$$\n", 58, 1),
        ("**Answer:**\n\\[\n\\boxed{58}\n\\]", 58, 1),
        ("**Answer**:\n\\[\n58\n\\]", 58, 1),
        ("So \\boxed{58}.\nFinal Answer: The total comes to 58. We are done.", 58, 1),
        ("So \\boxed{58}.\nAnswer: There are 58 ways to seat 4 people.", 58, 1),
        ("So \\boxed{58}.\nAnswer: see above", 58, 1),
        ("So \\boxed{58}.\nAnswer: The total is 59.", 58, 0),
        ("So \\boxed{58}.\nAnswer: The total is 58 or 59.", 58, 0),
        ("Answer: 57\nNo, that is off by one: \\boxed{58}", 58, 1),
        (r"Answer: 58\%", 58, 1),
        ("Answer: **58** ways", 58, 1),
        (r"Answer: The area is $\frac{1}{2}$ square units.", 0.5, 1),
        ("Answer: 57 or 58", 58, 0),
        ("Answer: 58. Or maybe 57.", 58, 0),
        ("Answer: It is 57, or it is 58", 58, 0),
        ("Answer: not 58", 58, 0),
        ("Answer: at least 58", 58, 0),
        ("Answer:", 58, 0),
    ],
    "gsm8k": [
        ("## Final Answer\n42 apples in 6 bags", 42, 1),
        ("#### 30\nThat is 5 rows of 6.", 30, 1),
        ("#### 30\nThat is 5 rows of 6.", 6, 0),
        ("#### 30 chairs in 5 rows", 30, 1),
        ("#### 5 * 6 = 30", 30, 1),
        ("#### 1. Count the rows\nThere are 5.\n#### 2. Multiply\nThat gives 30.", 30, 1),
        (r"She needs \boxed{30} chairs for 5 rows.", 30, 1),
        (r"\boxed{\text{She needs 30 chairs}}", 30, 1),
        ("She needs **30** chairs for 5 rows.", 30, 1),
        ("<answer>30</answer> in 5 rows", 30, 1),
        ("The answer is $30 for 5 rows.", 30, 1),
        ("The answer is 25. Wait, one more row makes 30.", 30, 1),
        (r"It costs \boxed{47\,208}", 47208, 1),
        (r"It costs \boxed{47\,208}", 208, 0),
        (r"It costs 47\,208 in all.", 47208, 1),
        (r"\boxed{\frac{1}{4}}", 4, 0),
        ("She ate 1/4 of it.", 4, 0),
        ("She ate 1/4 of it.", 0.25, 1),
        ("The floor has 30 m^2.", 30, 1),
        ("30<|reserved_special_token_7|>", 30, 1),
        ("#### 30 or 31", 30, 0),
        ("It is 29 or 30.", 30, 0),
        ("It is 29 chairs or maybe 30 chairs.", 30, 0),
        (r"\boxed{29} or \boxed{30}", 30, 0),
        ("It takes 120 minutes or 2 hours.", 2, 1),
        (r"<think>\boxed{29}?</think>She needs 30.", 30, 1),
        ("30", r"Five rows of six make $\boxed{30}$.", 1),
        ("30", ["30"], 1),
        ("30", "30 men.", 1),
        ("Answer: 5 rows give a total of 30.", 30, 1),
    ],
    "boxed_gsm8k": [(r"\boxed{47\,208} in 2 years", 47208, 1), (r"\boxed{3} or \boxed{4}", 4, 0)],
    "boxed_multiple_choice": [
        (r"\boxed{\text{B}}", "B", 1),
        (r"\boxed{\textbf{(B)}\ 12}", "B", 1),
        (r"\boxed{A} or \boxed{B}", "B", 0),
        (r"\boxed{B}, that is, \boxed{B}", "B", 1),
    ],
    "f1": [
        ("2.5", "25", 0),
        ("-7", "7", 0),
        ("It is 2.5.", "it is 2.5", 1),
        ("Bergen", ["Bergen", "City of Bergen"], 1),
        ("old Bergen", ["Bergen", "the", "Bergen's old town"], 2 / 3),
        ("<think>Oslo or Bergen?</think> Bergen", "Bergen", 1),
        ("<think>Bergen", "Bergen", 0),
        ("I would say <answer>Bergen</answer>", "Bergen", 1),
    ],
    "boxed_f1": [(r"\boxed{\text{Bergen}}", "Bergen", 1)],
}


@pytest.mark.parametrize("rm_type", RESPONSES)
def test_answers_are_found_in_a_response(rm_type):
    assert misgraded(rm_type, RESPONSES[rm_type]) == []


def test_answers_multiple_choice_reads_one_option_however_it_is_written():
    right = ["(B)", "B.", "B. Oslo", "B) Oslo", "(B) Oslo", "b", "**B**", "Option B", "The answer is B.", "B: 12"]
    right += [r"\boxed{B}", "B. Vitamin D", "B. Both A and C", "B. John F. Kennedy", "B - tea or coffee", "\nB\n"]
    wrong = ["B or C", "B, C", "B/C", "(B) or (C)", "B. Oslo or C. Rome", "B. Oslo\nC. Rome", "BC", "B and C", "not B"]
    wrong += ["Bergen", "B is wrong", "B. Oslo, or maybe C", "C", "A or B", "B C D", "B. C. D."]
    cases = [(f"<answer>{text}</answer>", "B", int(text in right)) for text in right + wrong]
    cases += [
        ("<answer>A</answer> or <answer>B</answer>", "B", 0),
        ("<answer>B</answer>", "(B)", 1),
        ("<answer>B</answer>", ["B"], 1),
        ("<answer>C and A</answer>", "AC", 1),
        ("<answer>A or C</answer>", "AC", 0),
        ("<answer>A dog</answer>", "A", 0),
        ("<answer>Yes.</answer>", "yes", 1),
    ]
    cases += [("<answer>B. cereus</answer>", "B. subtilis", 0), ("<answer>B. Oslo.</answer>", "B. Oslo", 1)]
    assert misgraded("multiple_choice", cases) == []


ASKED = (
    "<|im_start|>user\nThink in <think></think>, and reply in <answer></answer>.<|im_end|>\n<|im_start|>assistant\n"
)


@pytest.mark.parametrize(
    ("rm_type", "prompt", "response", "label", "score"),
    [
        ("deepscaler", ASKED + "<think>\n\n</think>\n\n", r"\boxed{4}", 4, 1),
        ("boxed_deepscaler", ASKED + "<think></think>Let me see.", r" \boxed{4}", 4, 1),
        ("deepscaler", ASKED + "<think>\n\n</think>\n\n", r"<think>\boxed{4}", 4, 0),
        ("deepscaler", ASKED + "<think>\n", r"\boxed{4}", 4, 0),
        ("deepscaler", ASKED + "<think>\n", r"Hm.</think>\boxed{4}", 4, 1),
        ("deepscaler", ASKED, r"\boxed{4}", 4, 0),
        ("deepscaler", ASKED + "<think>a</think>b<|im_end|>\n" + ASKED, r"\boxed{4}", 4, 0),
        ("deepscaler", "Close with </think>. What is 2 + 2?", r"\boxed{4}", 4, 0),
        ("deepscaler", "", r"[THINK]Hm.[/THINK]\boxed{4}", 4, 1),
        ("multiple_choice", ASKED + "<answer>", "B</answer>", "B", 1),
        ("multiple_choice", ASKED + "<answer>(", "B)</answer>", "B", 1),
        ("multiple_choice", ASKED, "B</answer>", "B", 0),
        ("math", ASKED + r"It is $\boxed{", "4}$", 4, 1),
        ("math", r"Put it in \boxed{}.", "4}", 4, 0),
        ("dapo", "What is 2 + 2?\nAnswer:", " 4", 4, 1),
        ("gsm8k", "How many?\nAnswer:", " 2 bags of 2, so 4.", 4, 1),
        ("gsm8k", "How many?\nAnswer:", " 2 bags of 2 hold 4.", 4, 1),
        ("f1", "Where?\nanswer:", " Oslo", "Oslo", 1),
        ("f1", ASKED + "<think>\n", "Oslo", "Oslo", 0),
    ],
)
def test_answers_count_what_the_prompt_opened_or_closed(rm_type, prompt, response, label, score):
    assert credit(rm_type, response, label, prompt) == score


PIECES = r"""\boxed{ } { ( ) [ ] \{ \} , ; = < \le \pm \cup \frac \sqrt \text{ ^ _ % $ . - / | ! 0 3 12 x e i or
\infty \approx \in \begin{pmatrix} \end{pmatrix} \\ & <answer> </answer> #### Answer: \sin \ne"""


@settings(deadline=None, derandomize=True)
@given(st.lists(st.sampled_from([*PIECES.split(), " "]), max_size=8).map("".join))
def test_answers_that_are_malformed_are_wrong_and_not_errors(text):
    for rm_type in RULES:
        assert credit(rm_type, rf"</think><answer>Answer: \boxed{{{text}}}</answer>", "7654") == 0
    for label in (r"y = 76x", r"(76, 77] \cup \{80\}", r"76x > y"):
        assert credit("math", rf"\boxed{{{text}}}", label) == 0


@pytest.mark.parametrize("piece", [r"\boxed{", r"\boxed{1} ", "<answer>", "1 ", "1", "#### ", " ", "answer: ", "**1"])
def test_answers_are_found_quickly_in_a_degenerate_response(piece):
    text = piece * (50_000 // len(piece))
    started = time.process_time()
    for rule in RULES.values():
        for response in (text, rf"</think><answer>\boxed{{{text}}}</answer>"):
            candidates = rule.read("", response)
            assert rule.credit(candidates, rule.expected("7654")) == 0
    assert time.process_time() - started < 3
