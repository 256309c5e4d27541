"""The histogram tree grower and the predictor shared by `gbrt` and `rf`.

A tree is a Newton step on the log loss. Row i, with weight w and probability p, has gradient g = w (y - p) and Hessian
h = w p (1 - p). A node with sums G and H, shrunk toward a prior value v, has

    value = (G + l2 v) / (H + l2)        score = (G - v H)² / (H + l2)

and the gain of a split is the children's scores minus the parent's (Friedman 1999; Chen and Guestrin 2016).
"""
