import cyclopts

from routebook.services.demo.standalone import run_agents

cyclopts.run(run_agents)
