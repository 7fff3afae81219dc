package Regent::Decide::Findings::Server;

use v5.26;
use warnings;
use experimental 'signatures';

# What `regent check` finds about a server and its host, whatever its role.

use Exporter 'import';
use Regent::Decide::Evidence 'is_durable';
use Regent::Decide::Findings::Finding 'finding';
use Regent::Decide::Readiness 'grant_remedy';
use Regent::Decide::Topology 'is_deposed';

our @EXPORT_OK = qw(about_server about_unreachable);

# Privileges that are named only to those who use them.
my %IS_ASKED_ELSEWHERE = map { $_ => 1 } 'a reseed', 'loading plugins';

my %ABILITY = (
    ssh => [
        warning =>
            'its host cannot be reached over SSH, so its logs cannot be read, it cannot be fed, and its process cannot be seen or killed',
        'Give the manager a key for ssh_user on this host.'
    ],
    binlog => [
        warning =>
            'its binlog cannot be read, so commits that no replica received are lost if it crashes as the primary',
        'Let ssh_user read the binlogs, or set ssh_sudo=1 or master_binlog_dir.'
    ],
    relay => [
        warning => 'its relay logs cannot be read, so it cannot give other replicas what they lack',
        'Let ssh_user read them, or set ssh_sudo=1.'
    ],
    process => [
        warning => 'its process cannot be seen, so a crash is known only from the replicas',
        'Let ssh_user read the pid file, or set ssh_sudo=1.'
    ],
    kill => [
        warning => 'its process cannot be killed if it hangs',
        q{Use the server's own user as ssh_user, or set ssh_sudo=1.}
    ],
    witness => [
        error => 'its host cannot test the primary, so it is no witness',
        q{Make the primary's name resolve on this host.}
    ],
    vip =>
        [error => 'the vip cannot be moved on its host', 'Check vip_interface, and use ssh_user=root or ssh_sudo=1.'],
    client => [error => 'the guard cannot run on its host', 'Install the command-line client, or set client_bindir.'],
);

sub about_server ($survey, $row) { return (_abilities($row), _settings($survey, $row)) }

sub about_unreachable ($survey, $row, $primary) {
    return finding(
        error => 'primary_down',
        $row, "the primary cannot be reached: $row->{error}", q{If it is dead, run 'regent failover'.}
    ) if $row == $primary;
    my $is_expected = $row->{ignore_fail} || is_deposed($survey, $row->{id});
    return finding(
        $is_expected ? 'warning' : 'error',
        'unreachable',
        $row,
        "it cannot be reached: $row->{error}",
        $row->{state} eq 'error'
        ? 'Check user, password and the grants in docs/servers.md.'
        : 'Start it, or take it out of the config.'
    );
}

sub _abilities ($row) {
    my $missing = { ($row->{abilities} // {})->%* };
    delete @$missing{qw(binlog relay)} if $row->{encrypted_logs};
    return map { finding($ABILITY{$_}[0], "no_$_", $row, "$ABILITY{$_}[1] ($missing->{$_})", $ABILITY{$_}[2]) }
        sort keys %$missing;
}

sub _settings ($survey, $row) {
    my $settings     = $survey->{settings};
    my $may_lead     = !$row->{no_master} && $row->{log_bin};
    my $will_persist = $settings->{boot_read_only} && $row->{flavor} eq 'mysql' && $row->{release} >= 80_000;
    my @privileged   = ($row->{privileged_accounts} // [])->@*;
    return (
        $may_lead && !$row->{boots_read_only} && !$will_persist
        ? finding(
            warning => 'boots_writable',
            $row, 'it may start writable, and a supervisor may restart it just after it was replaced',
            'Put read_only=1 in its option file' . ($row->{flavor} eq 'mysql' ? ', or set boot_read_only=1.' : '.')
            )
        : (),
        $may_lead && !is_durable($row)
        ? finding(
            warning => 'not_durable',
            $row, 'a power cut can take commits from it, and it could not be rejoined afterwards',
            'Set sync_binlog=1 and innodb_flush_log_at_trx_commit=1.'
            )
        : (),
        !($row->{instrumented} // 1)
        ? finding(
            warning => 'no_performance_schema',
            $row,
            q{Regent cannot see its locks or its appliers, so a backup or half a transaction can hold a failover up},
            'Set performance_schema=ON.'
            )
        : (),
        $row->{binlog_storage_engine}
        ? finding(
            error => 'binlog_in_engine',
            $row, 'it keeps its binlog in a storage engine, where Regent cannot read it',
            'Remove binlog_storage_engine from its option file.'
            )
        : (),
        $row->{encrypted_logs}
        ? finding(
            ($row->{channel} // { by_gtid => 1 })->{by_gtid} ? 'warning' : 'error',
            'encrypted_logs',
            $row,
            'its logs are encrypted: replicas catch up from each other by GTID, and commits that none received cannot be rescued',
            'Use GTIDs and strict semi-sync.'
            )
        : (),
        map({ finding(
                    warning => 'no_privilege',
                    $row, "Regent's account lacks $_->{privilege}, which is needed for $_->{needed_for}",
                    grant_remedy($_)
            ) }
            grep { !$_->{is_essential} && !$IS_ASKED_ELSEWHERE{ $_->{needed_for} } }
                ($row->{missing_privileges} // [])->@*),
        $row->{refuses_config}
        ? finding(
            error => 'stale_repl_password',
            $row, "with the repl_user and repl_password of the config, $row->{refuses_config}",
            'Correct the config, or the account.'
            )
        : (),
        @privileged
        ? finding(
            note => 'privileged',
            $row, 'read_only does not stop ' . join(', ', @privileged), 'Let applications use other accounts.'
            )
        : (),
    );
}

1;
