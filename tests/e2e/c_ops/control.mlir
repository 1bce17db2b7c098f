// Loops, branches and calls.
module @control attributes {mhlo.num_replicas = 1 : i32} {
  func.func private @double(%x: tensor<2xi32> loc("x")) -> (tensor<2xi32> {jax.result_info = "result"}) {
    %0 = stablehlo.add %x, %x : tensor<2xi32> loc(#here)
    func.return %0 : tensor<2xi32>
  }

  func.func public @main() {
    %zero = stablehlo.constant dense<0> : tensor<i32>
    %one = stablehlo.constant dense<1> : tensor<i32>
    %five = stablehlo.constant dense<5> : tensor<i32>
    %first = stablehlo.constant dense<[0, 2]> : tensor<2xi32>
    %second = stablehlo.constant dense<1> : tensor<2xi32>
    // Fibonacci's and Lucas's numbers: each part of the state is read after the other has changed.
    %0:3 = stablehlo.while(%i = %zero, %a = %first, %b = %second) : tensor<i32>, tensor<2xi32>, tensor<2xi32>
    cond {
      %more = stablehlo.compare LT, %i, %five : (tensor<i32>, tensor<i32>) -> tensor<i1>
      stablehlo.return %more : tensor<i1>
    } do {
      %next = stablehlo.add %i, %one : tensor<i32>
      %sum = stablehlo.add %a, %b : tensor<2xi32>
      stablehlo.return %next, %b, %sum : tensor<i32>, tensor<2xi32>, tensor<2xi32>
    }
    check.expect_eq_const %0#1, dense<[5, 11]> : tensor<2xi32>

    %done = stablehlo.compare EQ, %0#0, %five : (tensor<i32>, tensor<i32>) -> tensor<i1>
    %1 = "stablehlo.if"(%done) ({
      %twice = func.call @double(%0#2) : (tensor<2xi32>) -> tensor<2xi32>
      stablehlo.return %twice : tensor<2xi32>
    }, {
      stablehlo.return %first : tensor<2xi32>
    }) : (tensor<i1>) -> tensor<2xi32>
    check.expect_eq_const %1, dense<[16, 36]> : tensor<2xi32>

    // An index that is out of range takes the last branch.
    %2 = "stablehlo.case"(%0#0) ({
      stablehlo.return %first : tensor<2xi32>
    }, {
      %twice = stablehlo.composite "acme.double" %1 {decomposition = @double} : (tensor<2xi32>) -> tensor<2xi32>
      stablehlo.return %twice : tensor<2xi32>
    }) : (tensor<i32>) -> tensor<2xi32>
    %3 = stablehlo.optimization_barrier %2 : tensor<2xi32>
    %4 = stablehlo.custom_call @Sharding(%3) {mhlo.sharding = "{replicated}"} : (tensor<2xi32>) -> tensor<2xi32>
    check.expect_eq_const %4, dense<[32, 72]> : tensor<2xi32>
    return
  }
}
#here = loc("control.py":1:1)
