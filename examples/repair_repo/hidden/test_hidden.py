import sys
import unittest


class Hidden(unittest.TestCase):
    def setUp(self):
        sys.path.append(".")  # last, so that no file of the agent's stands in for a module of Python's
        self.parse = __import__("durations").parse

    def test_sums(self):
        for text, seconds in {"45s": 45, "2m5s": 125, "1h1m1s": 3661}.items():
            self.assertEqual(self.parse(text), seconds)

    def test_refusals(self):
        for text in ("", "5", "1d"):
            self.assertRaises(ValueError, self.parse, text)


unittest.main()
