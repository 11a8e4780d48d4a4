# Rscript mgus2.R FOLDER: deals the patients among four sites, and analyses the pooled rows as
# mgus2.toml does.
source(file.path(dirname(sub("--file=", "", grep("--file=", commandArgs(), value = TRUE))), "common.R"))

rows <- transform(mgus2, site = id %% 4 + 1, years = ptime / 12)
write_sites(mgus2, paste0("site", rows$site))
rows$outcome <- factor(rows$pstat + 2 * rows$death * (1 - rows$pstat))
curve <- function(age) splines::ns(age, knots = c(65, 78), Boundary.knots = c(40, 90))

incidence <- summary(survfit(Surv(years, outcome) ~ sex, rows), times = c(5, 10))
complete <- subset(rows, !is.na(mspike))
weighted <- finegray(Surv(years, outcome) ~ sex + mspike + age + id + site + strata(site), complete, etype = "1")
progression <- coxph(
  Surv(fgstart, fgstop, fgstatus) ~ sex + mspike + curve(age) + strata(site), weighted,
  weights = fgwt, cluster = id
)
death <- coxph(Surv(years, outcome == 2) ~ sex + curve(age) + strata(site), rows)

write_results(
  incidence = data.frame(estimate = incidence$pstate[, 2], se = incidence$std.err[, 2]),
  progression = terms_of(progression),
  death = terms_of(death)
)
