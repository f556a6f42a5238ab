"""A package of media processors, as SGLang's `SGLANG_EXTERNAL_MM_PROCESSOR_PACKAGE` names one."""
