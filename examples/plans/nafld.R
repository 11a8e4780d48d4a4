# Rscript nafld.R FOLDER: deals the people among five sites, each with three tables, and analyses
# the pooled rows as nafld.toml does.
source(file.path(dirname(sub("--file=", "", grep("--file=", commandArgs(), value = TRUE))), "common.R"))

tables <- list(people = nafld1, labs = nafld2, diagnoses = nafld3)
for (name in names(tables)) {
  write_sites(tables[[name]], file.path(paste0("site", tables[[name]]$id %% 5 + 1), name))
}

rows <- nafld1
rows$site <- rows$id %% 5
had <- function(name) rows$id %in% subset(nafld3, event == name & days <= 0)$id
rows <- transform(rows, nafld = had("nafld"), diabetes = had("diabetes"), hypertension = had("htn"))
hdl <- aggregate(value ~ id, subset(nafld2, test == "hdl" & days <= 0), mean)
rows$hdl <- hdl$value[match(rows$id, hdl$id)]
rows <- subset(transform(rows, years = futime / 365.25), age >= 40 & !is.na(bmi) & !is.na(hdl))

rate <- function(group) {
  test <- poisson.test(sum(group$status), sum(group$years) / 1000)
  unname(c(test$estimate, test$conf.int))
}
balance <- glm(nafld ~ age + male + bmi + hdl + diabetes + hypertension, binomial, rows, control = exactly)
rows$weight <- ifelse(rows$nafld, 1 - fitted(balance), fitted(balance))
effect <- coxph(Surv(years, status) ~ nafld + strata(site), rows, weights = weight, robust = TRUE)

write_results(
  people = nrow(rows),
  mortality = unname(lapply(split(rows, rows$nafld), rate)),
  balance = terms_of(balance),
  effect = terms_of(effect)
)
