// The functions that `dry/sample.py` calls. No exception leaves them.
#include <exception>

#include "surveyor.h"

#define EXPORTED extern "C" __attribute__((visibility("default")))

// The launch must have its regions, and outlive the survey. Returns null if there is no memory.
EXPORTED ptx::Surveyor* ptx_create_survey(ptx::Launch* launch, const ptx::SurveyPlan* plan) {
  try {
    return launch->most_in_memory != 0 ? new ptx::Surveyor(*launch, *plan) : nullptr;
  } catch (const ptx::Fault&) {
    return nullptr;
  } catch (const std::exception&) {
    return nullptr;
  }
}

EXPORTED void ptx_survey_block(ptx::Surveyor* surveyor, ptx::u32 place, double weight, bool probes,
                               ptx::SurveyOutcome* outcome) {
  try {
    try {
      surveyor->survey_block(place, weight, probes);
    } catch (const ptx::Fault& fault) {
      outcome->fault = fault;
    } catch (const ptx::Overflow& overflow) {
      outcome->overflow = overflow;
    }
    surveyor->describe(*outcome);
  } catch (const std::exception&) {
    outcome->fault.problem = ptx::kTooLarge;
  }
}

EXPORTED void ptx_destroy_survey(ptx::Surveyor* surveyor) {
  delete surveyor;
}
