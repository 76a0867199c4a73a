# Usage: Rscript peers.R TASK X.csv [ARGUMENT...] OUTPUT SEED. Writes doubles, seconds first.
arguments <- commandArgs(trailingOnly = TRUE)
X <- as.matrix(read.csv(arguments[2], header = FALSE))
set.seed(as.integer(tail(arguments, 1)))
elapsed <- function(expression) system.time(expression)[["elapsed"]]
suppressMessages(library(mclust))

result <- switch(arguments[1],
  search = {
    times <- replicate(2, elapsed(fit <<- Mclust(X, G = 1:9, verbose = FALSE)))
    c(min(times), -fit$bic)
  },
  em = {
    steps <- as.integer(arguments[5])
    z <- unmap(sample(as.integer(arguments[3]), nrow(X), replace = TRUE))
    control <- emControl(tol = c(0, 1e-8), itmax = c(steps, 1000))
    name <- if (ncol(X) == 1) "V" else arguments[4]
    time <- elapsed(fit <- me(X, name, z, control = control, warn = FALSE))
    time / abs(attr(fit, "info")[[1]])
  },
  gibbs = {
    K <- as.integer(arguments[3])
    sweeps <- as.integer(arguments[4])
    time <- elapsed(fit <- bayesm::rnmixGibbs(
      Data = list(y = scale(X)), Prior = list(ncomp = K, a = rep(1, K)),
      Mcmc = list(R = sweeps, keep = 1, nprint = 0)
    ))
    c(time, sapply(fit$nmix$compdraw, function(draw) sapply(draw, function(part) part$mu)))
  }
)
writeBin(as.double(result), tail(arguments, 2)[1])
