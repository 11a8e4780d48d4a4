# Rscript cgd.R FOLDER: writes a file for each centre, and analyses the pooled rows as cgd.toml does.
source(file.path(dirname(sub("--file=", "", grep("--file=", commandArgs(), value = TRUE))), "common.R"))

write_sites(cgd, tolower(gsub("[^[:alpha:]]+", "-", cgd$center)))

recurrence <- coxph(Surv(tstart, tstop, status) ~ treat + age + inherit + strata(center), cgd, cluster = id)
counts <- lme4::glmer(
  status ~ treat + age + (1 | center), cgd, poisson,
  offset = log((tstop - tstart) / 365.25), nAGQ = 25
)

write_results(
  recurrence = terms_of(recurrence),
  counts = terms_of(counts, lme4::fixef(counts)),
  centre_sd = unname(lme4::getME(counts, "theta"))
)
