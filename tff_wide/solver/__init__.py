"""Newton's method on sums that the clients send, for the linear model and for infinite width.

The model is f(x) = Wᵀφ(x) + V_cᵀψ(x), with φ = (1, inputs, kernel features), and ψ = (), (1) or
(1, inputs). W is shared, and V_c is client c's own. Everything here is float64.
"""
