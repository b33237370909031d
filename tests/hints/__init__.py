"""People do what an error tells them, so a test follows each hint and checks the values.

`collector.py` finds the hints in the package's source, and `test_coverage.py` fails for one that
nothing follows. A follower names its hint by some of its words, with `{}` for each filled-in part:

    def test_rewinding_goes_back_to_the_last_finite_step(tmp_path):
        with Hint("To go back to it, call run.rewind({})") as hint:
            run = diverge(tmp_path)
        run.rewind(int(hint.blanks[0]))
        assert_identical(run.resume(like), (saved, 2))

It may stand in any test file. `accounts.py` has the hints that older tests follow, and those that
cannot be followed here. `losses.py` has the rule for advice that drops saved data.
"""
