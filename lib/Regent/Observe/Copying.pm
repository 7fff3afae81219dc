package Regent::Observe::Copying;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# What a server and its host have of the things that a reseed needs.

use Exporter 'import';
use Regent::Decide::Topology 'is_up';

our @EXPORT_OK = qw(examine_copying);

async sub examine_copying ($cluster, $row) {
    my ($server, $node) = ($cluster->server($row->{id}), $cluster->node($row->{id}));
    my %found = (has_ssh => $node->is_ready, missing_programs => []);
    $found{$_} = $server->config->{$_} ? 1 : 0 for qw(start_command stop_command);
    if ($row->{flavor} eq 'mysql') {
        $found{has_plugin} = is_up($row) && await $server->has_clone_plugin;
        return $row->{copying} = \%found;
    }
    $found{has_files_outside} = is_up($row) && await $server->has_files_outside_datadir;
    $found{missing_programs}  = (await $node->call(missing_programs => names => [qw(mariadb-backup mbstream)]))->{names}
        if $node->is_ready;
    return $row->{copying} = \%found;
}

1;
