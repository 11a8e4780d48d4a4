# Rscript reference.R FOLDER: writes R's own data sets there as CSV, each with a column `site`, and
# what R finds for their pooled rows as reference.json.
suppressMessages({library(survival); library(splines); library(lme4); library(sandwich)})
folder <- commandArgs(TRUE)[1]
out <- list()

keep <- function(name, rows, site = seq_len(nrow(rows)) %% 4) {
  rows$site <- site
  rows <- rows[!is.na(site), ]
  write.csv(rows, file.path(folder, paste0(name, ".csv")), row.names = FALSE, na = "")
  rows[] <- lapply(rows, function(x) if (is.factor(x)) as.character(x) else x)
  rows
}
coefs <- function(fit, covariance = vcov(fit), df = Inf, beta = coef(fit), ...) {
  se <- sqrt(diag(as.matrix(covariance)))
  list(names = names(beta), estimate = unname(beta), se = unname(se),
       p = unname(2 * pt(-abs(beta / se), df)), ...)
}
exactly <- glm.control(epsilon = 1e-14, maxit = 100)
finely <- coxph.control(eps = 1e-11, iter.max = 100)
hazards <- function(fit, test = TRUE) {
  coefs(fit, events = fit$nevent, deviance = -2 * fit$loglik[2],
        zph = if (test) unname(cox.zph(fit)$table[, "chisq"]))
}
curves <- function(fit, at) {
  groups <- if (is.null(fit$strata)) list(fit) else lapply(seq_along(fit$strata), function(i) fit[i])
  lapply(groups, function(one) {
    points <- summary(one)
    median <- quantile(one, 0.5)
    means <- sapply(at, function(end) summary(one, rmean = end)$table[c("rmean", "se(rmean)")])
    list(time = points$time, survival = points$surv, se = points$std.err, low = points$lower,
         high = points$upper, at_risk = points$n.risk, died = points$n.event, median = unname(unlist(median)),
         at = summary(one, times = at)$surv, at_se = summary(one, times = at)$std.err,
         mean = means[1, ], mean_se = means[2, ])
  })
}

lung <- keep("lung", survival::lung, survival::lung$inst)
veteran <- keep("veteran", survival::veteran)
cgd <- keep("cgd", survival::cgd, as.integer(survival::cgd$center))
colon <- subset(survival::colon, etype == 2)
colon <- keep("colon", colon, colon$id %% 5)
mgus2 <- survival::mgus2
mgus2$years <- ifelse(mgus2$pstat == 1, mgus2$ptime, mgus2$futime) / 12
mgus2$cause <- ifelse(mgus2$pstat == 1, 1, 2 * mgus2$death)
mgus2 <- keep("mgus2", mgus2, mgus2$id %% 3)
rotterdam <- keep("rotterdam", survival::rotterdam)
quine <- keep("quine", MASS::quine, seq_len(nrow(MASS::quine)) %% 3)
sleep <- keep("sleep", lme4::sleepstudy, as.integer(lme4::sleepstudy$Subject) %% 3)
epil <- keep("epil", MASS::epil, MASS::epil$subject %% 3)
bacteria <- keep("bacteria", MASS::bacteria, as.integer(MASS::bacteria$ID) %% 3)

# Regressions
fit <- lm(wt.loss ~ age + sex + ph.karno, lung)
out$linear <- coefs(fit, df = fit$df.residual, scale = sigma(fit)^2, deviance = deviance(fit))
fit <- glm(status ~ rx + age + nodes, binomial, colon, control = exactly)
out$logistic <- coefs(fit, deviance = deviance(fit))
out$robust <- coefs(fit, sandwich(fit))
out$by_client <- coefs(fit, vcovCL(fit, colon$site[!is.na(colon$nodes)], type = "HC1"), df = 4)
out$predicted <- unname(predict(fit, colon, type = "response"))
fit <- lm(time ~ celltype + karno, veteran)
out$joint <- as.list(unname(unlist(drop1(fit, test = "F")["celltype", c("F value", "Pr(>F)")])))
fit <- glm(Days ~ Eth + Sex + Age, quasipoisson, quine, control = exactly)
out$quasipoisson <- coefs(fit, df = fit$df.residual, dispersion = summary(fit)$dispersion)
fit <- MASS::glm.nb(Days ~ Eth + Sex + Age, quine, control = glm.control(epsilon = 1e-12, maxit = 100))
out$negative_binomial <- coefs(fit, theta = fit$theta, deviance = deviance(fit))
fit <- glm(y ~ trt + lbase, poisson, epil, control = exactly)
out$by_person <- coefs(fit, vcovCL(fit, epil$subject, type = "HC0"))
fit <- glm(death ~ ns(age, knots = c(45, 60), Boundary.knots = c(30, 80)), binomial, rotterdam, control = exactly)
out$given_knots <- coefs(fit)
out$spline <- hazards(coxph(Surv(dtime, death) ~ ns(age, df = 3) + strata(site), rotterdam, control = finely))

# Mixed models
mixed <- function(fit) {
  varied <- VarCorr(fit)[[1]]
  coefs(fit, beta = fixef(fit), sd = unname(attr(varied, "stddev")), sigma = sigma(fit),
        correlation = attr(varied, "correlation")[nrow(varied), 1], deviance = -2 * as.numeric(logLik(fit)))
}
out$slopes <- mixed(lmer(Reaction ~ Days + (Days | Subject), sleep))
out$site_intercepts <- mixed(lmer(ph.karno ~ age + sex + (1 | site), lung))
out$binary_visits <- mixed(glmer(y == "y" ~ trt + week + (1 | ID), bacteria, binomial, nAGQ = 25))
out$counted_visits <- mixed(glmer(y ~ trt + lbase + (1 | subject), epil, poisson, nAGQ = 25))

# Cox's model
out$lung <- hazards(coxph(Surv(time, status) ~ age + sex + strata(site), lung, control = finely))
out$breslow <- hazards(coxph(Surv(time, status) ~ celltype + karno + strata(site, trt), veteran, ties = "breslow", control = finely))
out$robust_ties <- hazards(coxph(Surv(futime, death) ~ sex + age + strata(site), mgus2, robust = TRUE, control = finely))
out$recurrent <- hazards(coxph(Surv(tstart, tstop, status) ~ treat + age + strata(site), cgd, cluster = id, control = finely))
out$pooled <- list(
  lung = hazards(coxph(Surv(time, status) ~ age + sex + ph.karno, lung, control = finely)),
  veteran = hazards(coxph(Surv(time, status) ~ celltype + trt + karno + age, veteran, control = finely)),
  cgd = hazards(coxph(Surv(tstart, tstop, status) ~ treat + sex + age, cgd, cluster = id, control = finely)),
  colon = hazards(coxph(Surv(time, status) ~ rx + sex + age + nodes, colon, control = finely)),
  mgus2 = hazards(coxph(Surv(futime, death) ~ sex + age + hgb, mgus2, control = finely))
)
out$concordance <- concordance(coxph(Surv(time, status) ~ age + sex + strata(site), lung))$concordance

# Curves
loglog <- function(formula, rows, ...) survfit(formula, rows, conf.type = "log-log", ...)
out$curves <- list(
  lung = curves(loglog(Surv(time, status) ~ sex, lung), c(180, 365)),
  veteran = curves(loglog(Surv(time, status) ~ trt, veteran), c(50, 100)),
  colon = curves(loglog(Surv(time, status) ~ rx, colon), c(365, 1826)),
  mgus2 = curves(loglog(Surv(futime, death) ~ sex, mgus2), c(60, 120))
)
out$log_rank <- list(
  lung = survdiff(Surv(time, status) ~ sex, lung)$chisq,
  veteran = survdiff(Surv(time, status) ~ trt, veteran)$chisq,
  colon = survdiff(Surv(time, status) ~ rx, colon)$chisq,
  mgus2 = survdiff(Surv(futime, death) ~ sex, mgus2)$chisq
)
out$follow_up <- unname(quantile(survfit(Surv(time, 1 - status) ~ 1, colon), 0.5)$quantile)
out$delayed <- curves(survfit(Surv(age, age + futime / 12, death) ~ sex, mgus2, conf.type = "log-log"), c(70, 80))
out$recurrent_curve <- curves(survfit(Surv(tstart, tstop, status) ~ treat, cgd, id = id, robust = TRUE, conf.type = "log-log"), c(100, 200))

# Competing risks
mgus2$state <- factor(mgus2$cause, 0:2, c("censored", "progression", "death"))
fit <- survfit(Surv(years, state) ~ sex, mgus2)
points <- summary(fit, times = c(10, 20))
out$incidence <- list(estimate = points$pstate[, 2], se = points$std.err[, 2])
long <- finegray(Surv(years, state) ~ sex + age + id, mgus2, etype = "progression")
out$fine_gray <- coefs(coxph(Surv(fgstart, fgstop, fgstatus) ~ sex + age, long, weights = fgwt, cluster = id, control = finely))
long <- do.call(rbind, lapply(split(mgus2, mgus2$site), function(rows) {
  finegray(Surv(years, state) ~ sex + age + id + site, rows, etype = "progression")
}))
out$fine_gray_by_site <- coefs(coxph(Surv(fgstart, fgstop, fgstatus) ~ sex + age + strata(site), long, weights = fgwt, cluster = id, control = finely))

fit <- with(mgus2, cmprsk::crr(years, cause, cbind(sexM = sex == "M", age), cengroup = paste(site, sex)))
out$fine_gray_censoring <- coefs(fit, fit$var, beta = fit$coef)

# Propensity weights
fit <- glm(hormon ~ age + meno + grade + log(1 + nodes), binomial, rotterdam, control = exactly)
chance <- fitted(fit)
out$propensity <- coefs(fit)
for (estimand in c("ate", "att", "overlap")) {
  target <- switch(estimand, ate = 1, att = chance, overlap = chance * (1 - chance))
  rotterdam$w <- target / ifelse(rotterdam$hormon == 1, chance, 1 - chance)
  df <- sum(rotterdam$w^2)^2 / sum(rotterdam$w^4)
  df <- if (df < 50) max(df, 10) else Inf
  arms <- split(rotterdam, rotterdam$hormon)
  fit <- suppressWarnings(glm(death ~ hormon, binomial, rotterdam, weights = w, control = exactly))
  out[[estimand]] <- list(
    cox = coefs(coxph(Surv(dtime, death) ~ hormon + strata(site), rotterdam, weights = w, robust = TRUE, control = finely), df = df),
    glm = coefs(fit, sandwich(fit), df),
    curves = curves(survfit(Surv(dtime, death) ~ hormon, rotterdam, weights = w, robust = TRUE, conf.type = "log-log"), c(1000, 3000)),
    log_rank = coxph(Surv(dtime, death) ~ hormon, rotterdam, weights = w, robust = TRUE, ties = "breslow")$rscore,
    ages = unname(sapply(arms, function(arm) weighted.mean(arm$age, arm$w))),
    smd = unname(diff(sapply(arms, function(arm) weighted.mean(arm$age, arm$w)))) /
      sqrt(if (estimand == "att") var(arms[[2]]$age) else mean(sapply(arms, function(arm) var(arm$age)))),
    shares = unname(sapply(arms, function(arm) weighted.mean(arm$meno, arm$w))),
    effective = unname(sapply(arms, function(arm) sum(arm$w)^2 / sum(arm$w^2)))
  )
}

# Rates, and the cohort's table
events <- tapply(colon$status, colon$sex, sum)
years <- tapply(colon$time / 365.25, colon$sex, sum)
test <- poisson.test(rev(events), rev(years))
out$rates <- list(
  intervals = lapply(1:2, function(i) as.numeric(poisson.test(events[i], years[i])$conf.int)),
  ratio = unname(c(test$estimate, test$conf.int, test$p.value)),
  prevalence = as.numeric(binom.test(sum(colon$obstruct), nrow(colon))$conf.int)
)
out$table <- list(
  mean = c(mean(colon$age), unname(tapply(colon$age, colon$rx, mean))),
  sd = c(sd(colon$age), unname(tapply(colon$age, colon$rx, sd))),
  quartiles = unname(lapply(c(list(colon$age), split(colon$age, colon$rx)), function(x) unname(quantile(x, 1:3 / 4)))),
  welch = oneway.test(age ~ rx, colon)$p.value,
  counts = unname(unclass(table(colon$sex, colon$rx))),
  chi_squared = chisq.test(colon$sex, colon$rx, correct = FALSE)$p.value
)

out$table$smd <- with(subset(colon, rx != "Lev"), {
  shares <- tapply(sex, rx, mean)
  c(abs(diff(tapply(age, rx, mean))) / sqrt(mean(tapply(age, rx, var))),
    abs(diff(shares)) / sqrt(mean(shares * (1 - shares))))
})
out$table <- lapply(out$table, unname)

# Standardised rates, with Fay and Feuer's interval
events <- with(colon, tapply(status, list(extent >= 3, sex), sum))[, 2]
years <- with(colon, tapply(time / 365.25, list(extent >= 3, sex), sum))[, 2]
w <- c(0.4, 0.6) / years
rate <- sum(w * events)
v <- sum(w^2 * events)
out$rates$standardised <- c(rate, qgamma(0.025, rate^2 / v, rate / v),
  qgamma(0.975, (rate + max(w))^2 / (v + max(w)^2), (rate + max(w)) / (v + max(w)^2)))

# Subgroups, contrasts, a spline's curve, and each site's estimates
fit <- coxph(Surv(time, status) ~ obstruct * factor(sex) + age + strata(site), colon, control = finely)
within <- coxph(Surv(time, status) ~ factor(sex) + obstruct:factor(sex) + age + strata(site), colon, control = finely)
out$subgroups <- list(within = coefs(within), p = coefs(fit)$p[4])
fit <- glm(status ~ relevel(factor(rx), "Lev+5FU") + age + nodes, binomial, colon, control = exactly)
out$contrast <- unname(summary(fit)$coefficients[3, ])
fit <- glm(death ~ ns(age, knots = c(45, 60), Boundary.knots = c(30, 80)), binomial, rotterdam, control = exactly)
basis <- ns(c(30, 80, 52.5), knots = c(45, 60), Boundary.knots = c(30, 80))
gaps <- sweep(basis[1:2, ], 2, basis[3, ])
out$curve <- list(estimate = c(gaps %*% coef(fit)[-1]), se = sqrt(diag(gaps %*% vcov(fit)[-1, -1] %*% t(gaps))))
own <- sapply(split(colon, colon$site), function(rows) {
  summary(glm(status ~ nodes, binomial, rows, control = exactly))$coefficients[2, 1:2]
})
w <- 1 / own[2, ]^2
q <- sum(w * (own[1, ] - weighted.mean(own[1, ], w))^2)
tau2 <- max(q - 4, 0) / (sum(w) - sum(w^2) / sum(w))
w <- 1 / (own[2, ]^2 + tau2)
out$by_site <- list(own = unname(t(own)), summary = c(5, weighted.mean(own[1, ], w), sum(w)^-0.5, tau2,
  max(1 - 4 / q, 0), q, pchisq(q, 4, lower.tail = FALSE)))

# A model of the men, validated on the women
fit <- glm(status ~ age + nodes, binomial, subset(colon, sex == 1), control = exactly)
women <- subset(colon, sex == 0 & !is.na(nodes))
women$eta <- predict(fit, women)
order <- concordance(status ~ eta, women)
out$validated <- list(
  auc = c(order$concordance, sqrt(order$var)), brier_score = mean((women$status - plogis(women$eta))^2),
  calibration_slope = unname(summary(glm(status ~ eta, binomial, women))$coefficients[2, 1:2]),
  calibration_intercept = unname(summary(glm(status ~ offset(eta), binomial, women))$coefficients[1, 1:2])
)

jsonlite::write_json(out, file.path(folder, "reference.json"), digits = NA, na = "null", null = "null", auto_unbox = TRUE)
