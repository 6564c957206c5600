import unittest

import calc


class Sum(unittest.TestCase):
    def test_add(self):
        self.assertEqual(calc.add(2, 3), 5)
