package Regent::Decide::Findings;

use v5.26;
use warnings;
use experimental 'signatures';

# What `regent check` finds in a survey. An error blocks or endangers a failover; a warning costs data or time
# in some failure; a note is worth knowing.

use Exporter 'import';
use List::Util qw(any pairvalues uniq);
use List::UtilsBy 'uniq_by';
use Regent::Decide::Evidence 'is_durable';
use Regent::Decide::Fitness 'why_not_follow';
use Regent::Decide::Readiness qw(grant_remedy hazards);
use Regent::Decide::Reseed 'rehearse_reseeds';
use Regent::Decide::SemiSync 'never_falls_back';
use Regent::Decide::Silences 'about_silences';
use Regent::Decide::Switch 'blocker_text';
use Regent::Decide::Topology qw(errant_transactions followers is_deposed is_up source_of);

our @EXPORT_OK = qw(findings);

my %RANK = (error => 0, warning => 1, note => 2);

# `status` is red for these too, but a failover would work.
my %IS_ONLY_WARNING =
    map { $_ => 1 } qw(replica_writable vip_absent cannot_apply semisync_lowered semisync_pending semisync_lost);

# These are found as `unreachable` and `replication_stopped`.
my %IS_TOLD_OTHERWISE = map { $_ => 1 } qw(unusable applier_failed);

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

# $plans comes from Regent::Decide::Status::rehearse.
sub findings ($survey, $primary, $plans) {
    my @rows     = grep { !$_->{drained} } $survey->{servers}->@*;
    my @findings = (
        about_silences($survey->@{qw(settings memory)}),
        map({ _finding(error => $_->{code}, undef, "a failover would be refused: $_->{text}", '') }
            $plans->{crash}{refusals}->@*),
        map({ _finding(
                    warning => $_->{code},
                    undef, "if the primary's host is lost, a failover would be refused: $_->{text}", ''
            ) }
            grep {
                my $code = $_->{code};
                !any { $_->{code} eq $code } $plans->{crash}{refusals}->@*
            } $plans->{host_loss}{refusals}->@*),
        map({ +{ %$_, severity => $IS_ONLY_WARNING{ $_->{code} } ? 'warning' : 'error' } }
            grep { !$IS_TOLD_OTHERWISE{ $_->{code} } } is_up($primary) ? hazards($survey, $primary, $plans) : ()),
        _other_candidates($survey, $primary, $plans->{crash}{winner} // ''),
        map({ +{ %$_, severity => 'warning' } } $plans->{crash}{warnings}->@*),
        map({ _unreachable($survey, $_, $primary) } grep { !is_up($_) } @rows),
        map({ (
                _abilities($_),
                _any_server($survey, $_),
                $_ == $primary ? _primary($survey, $_) : _replica($survey, $_, $primary)
        ) } grep { is_up($_) } @rows),
        _cluster($survey, $primary),
        map({ _finding(
                    note => 'drained',
                    $_, 'it is drained, and is not checked', "'regent undrain $_->{id}' ends that."
            ) }
            grep { $_->{drained} } $survey->{servers}->@*),
        map({ _finding(note => 'no_reseed', undef, "a reseed could not run: $_->{text}", "$_->{remedy}.") }
            uniq_by { $_->{text} } map { @$_ } pairvalues rehearse_reseeds($survey, $primary)),
    );
    my @sorted = map { $findings[$_] }
        sort { $RANK{ $findings[$a]{severity} } <=> $RANK{ $findings[$b]{severity} } || $a <=> $b } 0 .. $#findings;
    return @sorted;
}

sub _finding ($severity, $code, $row, $text, $remedy) {
    return { severity => $severity, code => $code, server => $row && $row->{id}, text => $text, remedy => $remedy };
}

sub _unreachable ($survey, $row, $primary) {
    return _finding(
        error => 'primary_down',
        $row, "the primary cannot be reached: $row->{error}", q{If it is dead, run 'regent failover'.}
    ) if $row == $primary;
    my $is_expected = $row->{ignore_fail} || is_deposed($survey, $row->{id});
    return _finding(
        $is_expected ? 'warning' : 'error',
        'unreachable',
        $row,
        "it cannot be reached: $row->{error}",
        $row->{state} eq 'error'
        ? 'Check user, password and the grants in docs/servers.md.'
        : 'Start it, or take it out of the config.'
    );
}

# They are passed over while a better one is there, but a switch may ask for them.
sub _other_candidates ($survey, $primary, $winner_id) {
    my @replicas = grep { !$_->{drained} } followers($survey, $primary->{id});
    my @findings;
    for my $row (grep { $_->{id} ne $winner_id && !$_->{no_master} && $_->{log_bin} } @replicas) {
        my $no_feed = ($row->{rehearsed} // {})->{feed};
        push @findings,
            _finding(
            error => 'no_feed',
            $row, "it could not be given rescued transactions: $no_feed", Regent::Decide::Readiness::FEED_REMEDY
            ) if $no_feed;
        for my $other (grep { $_ != $row && $_->{flavor} eq $row->{flavor} } @replicas) {
            my $why = why_not_follow($other, $row) // next;
            push @findings,
                _finding(
                error => 'cannot_follow',
                $other, "it could not follow $row->{id}: $why", 'Make the two agree, or set no_master=1 there.'
                );
        }
    }
    return @findings;
}

sub _abilities ($row) {
    my $missing = { ($row->{abilities} // {})->%* };
    delete @$missing{qw(binlog relay)} if $row->{encrypted_logs};
    return map { _finding($ABILITY{$_}[0], "no_$_", $row, "$ABILITY{$_}[1] ($missing->{$_})", $ABILITY{$_}[2]) }
        sort keys %$missing;
}

sub _any_server ($survey, $row) {
    my $settings     = $survey->{settings};
    my $may_lead     = !$row->{no_master} && $row->{log_bin};
    my $will_persist = $settings->{boot_read_only} && $row->{flavor} eq 'mysql' && $row->{release} >= 80_000;
    my @privileged   = ($row->{privileged_accounts} // [])->@*;
    return (
        $may_lead && !$row->{boots_read_only} && !$will_persist
        ? _finding(
            warning => 'boots_writable',
            $row, 'it may start writable, and a supervisor may restart it just after it was replaced',
            'Put read_only=1 in its option file' . ($row->{flavor} eq 'mysql' ? ', or set boot_read_only=1.' : '.')
            )
        : (),
        $may_lead && !is_durable($row)
        ? _finding(
            warning => 'not_durable',
            $row, 'a power cut can take commits from it, and it could not be rejoined afterwards',
            'Set sync_binlog=1 and innodb_flush_log_at_trx_commit=1.'
            )
        : (),
        !($row->{instrumented} // 1)
        ? _finding(
            warning => 'no_performance_schema',
            $row,
            q{Regent cannot see its locks or its appliers, so a backup or half a transaction can hold a failover up},
            'Set performance_schema=ON.'
            )
        : (),
        $row->{binlog_storage_engine}
        ? _finding(
            error => 'binlog_in_engine',
            $row, 'it keeps its binlog in a storage engine, where Regent cannot read it',
            'Remove binlog_storage_engine from its option file.'
            )
        : (),
        $row->{encrypted_logs}
        ? _finding(
            ($row->{channel} // { by_gtid => 1 })->{by_gtid} ? 'warning' : 'error',
            'encrypted_logs',
            $row,
            'its logs are encrypted: replicas catch up from each other by GTID, and commits that none received cannot be rescued',
            'Use GTIDs and strict semi-sync.'
            )
        : (),
        map({ _finding(
                    warning => 'no_privilege',
                    $row, "Regent's account lacks $_->{privilege}, which is needed for $_->{needed_for}",
                    grant_remedy($_)
            ) }
            grep { !$_->{is_essential} && !$IS_ASKED_ELSEWHERE{ $_->{needed_for} } }
                ($row->{missing_privileges} // [])->@*),
        $row->{refuses_config}
        ? _finding(
            error => 'stale_repl_password',
            $row, "with the repl_user and repl_password of the config, $row->{refuses_config}",
            'Correct the config, or the account.'
            )
        : (),
        @privileged
        ? _finding(
            note => 'privileged',
            $row, 'read_only does not stop ' . join(', ', @privileged), 'Let applications use other accounts.'
            )
        : (),
    );
}

sub _primary ($survey, $row) {
    my $semisync = $row->{semisync};
    return (
        $row->{read_only} ? _finding(
            error => 'primary_read_only',
            $row, 'the primary is read-only', 'Set read_only=0 if it is meant to take writes.'
        ) : (),
        $semisync->{enabled} && $semisync->{clients} < $semisync->{acks} ? _finding(
            error => 'too_few_ackers',
            $row, "$semisync->{clients} of the $semisync->{acks} semi-sync replicas that it needs are attached",
            'Enable semi-sync on the replicas, and restart their receivers.'
        ) : (),
        $semisync->{strangers} ? _finding(
            warning => 'unknown_acker',
            $row, "$semisync->{strangers} of its semi-sync replicas are not in the config, so semi-sync proves nothing",
            'Add them to the config, or turn semi-sync off on them.'
        ) : (),
        $semisync->{enabled} && !never_falls_back($semisync) ? _finding(
            warning => 'semisync_falls_back',
            $row, 'semi-sync can fall back to asynchronous, so it proves nothing',
            'Set its timeout to 86400000 ms or more, and wait_no_slave (wait_no_replica) to ON.'
        ) : (),
        $semisync->{enabled} && $semisync->{wait_point} ne 'AFTER_SYNC' ? _finding(
            warning => 'semisync_after_commit',
            $row, 'other sessions see a commit before it is acknowledged, so semi-sync is no fence',
            'Set its wait_point to AFTER_SYNC.'
        ) : (),
        map {
            _finding(
                note => 'switch_blocker',
                $row, 'a switch would wait for ' . blocker_text($_), 'Let it end, or switch with --kill-blockers.'
            )
        } ($survey->{blockers} // [])->@*,
    );
}

sub _replica ($survey, $row, $primary) {
    my $channel = $row->{channel} // return _finding(
        error => 'not_replicating',
        $row, 'it does not replicate from this cluster', "Run 'regent rejoin $row->{id}'."
    );
    my $errant  = errant_transactions($survey, $row, $primary);
    my ($error) = grep { defined } @$channel{qw(applier_error receiver_error)};
    my $stopped = $channel->{applier} ne 'running' || $channel->{receiver} ne 'running';
    return (
        $stopped && is_up($primary)
        ? _finding(
            error => 'replication_stopped',
            $row, 'its replication is not running' . ($error ? " (error $error->{code}: $error->{text})" : ''),
            'Mend the cause, and start it.'
            )
        : (),
        source_of($row) ne $primary->{id} && !$row->{multi_tier_slave}
        ? _finding(
            warning => 'second_tier',
            $row, 'it replicates from ' . source_of($row) . ', so it is never promoted',
            "Run 'regent rejoin $row->{id}', or set multi_tier_slave=1 if that is intended."
            )
        : (),
        $errant->is_empty ? () : _finding(
            warning => 'errant',
            $row, 'it has transactions that the primary lacks: ' . $errant->text, q{Run 'regent repair --errant'.}
        ),
        !$row->{read_only} && $row->{no_master}
        ? _finding(warning => 'replica_writable', $row, 'it is a writable replica', 'Set read_only=1.')
        : (),
        $row->{skips_errors}
        ? _finding(
            warning => 'skips_errors',
            $row, 'it skips errors, so it may lack transactions that it counts as applied',
            'Remove slave_skip_errors (replica_skip_errors), and compare its data.'
            )
        : (),
        $row->{offline}
        ? _finding(
            warning => 'offline_mode',
            $row, 'it has offline_mode=ON, which a promotion would turn off', 'Turn it off, or set no_master=1.'
            )
        : (),
        $row->{log_bin} || $row->{no_master} ? () : _finding(
            warning => 'no_binlog',
            $row, 'its binary log is off, so it cannot be promoted', 'Turn log_bin on, or set no_master=1.'
        ),
        $row->{relay_log_purge} && !($channel->{by_gtid} && $row->{log_updates})
        ? _finding(
            warning => 'relay_log_purge',
            $row, q{it purges its relay logs, so a lagging replica may be left behind if the primary's host is lost},
            q{Set relay_log_purge=0, and run 'regent-node purge-relay-logs' from cron.}
            )
        : (),
        map({ _finding(
                    warning => 'may_have_holes',
                    $row, $_,
                    "Run 'regent rejoin $row->{id} --reseed'; or compare its data, and run 'regent rejoin $row->{id}'."
        ) } $survey->{memory}{doubted}{ $row->{id} } // ()),
        _ready_for_change($row, $primary),
    );
}

# What would go wrong only once the primary changes.
sub _ready_for_change ($row, $primary) {
    my $account = '`' . ($row->{lacks_account} // '') =~ s/`/``/gr . '`';
    my $channel = $row->{channel};
    return (
        $row->{lacks_account} ? _finding(
            error => 'no_repl_account',
            $row, "$row->{lacks_account} lacks REPLICATION SLAVE here, so nobody could follow it",
            "Run there, with sql_log_bin=0: CREATE USER IF NOT EXISTS $account IDENTIFIED BY 'PASSWORD';"
                . " GRANT REPLICATION SLAVE ON *.* TO $account"
            )
        : (),
        $row->{flavor} eq 'mysql'
            && $row->{release} >= 80_000
            && !(grep { $channel->{options}{$_} } qw(SSL GET_PUBLIC_KEY PUBLIC_KEY_PATH)) ? _finding(
            note => 'cold_login',
            $row, 'with caching_sha2_password, Regent would have to let it ask a new primary for its public key',
            'If that plugin is used, set SOURCE_SSL=1 or GET_SOURCE_PUBLIC_KEY=1.'
            )
        : (),
        source_of($row) ne $primary->{id} && !$channel->{by_gtid} ? _finding(
            warning => 'second_tier_by_position',
            $row, 'without GTIDs it cannot be moved if ' . source_of($row) . ' dies', 'Let it replicate by GTID.'
            )
        : (),
        ($primary->{semisync} // {})->{enabled} && !$row->{semisync}{available} && !$row->{no_master} ? _finding(
            warning => 'no_semisync_plugin',
            $row, 'as the primary it could not use semi-sync', 'Install the semi-sync source plugin.'
            )
        : (),
    );
}

sub _cluster ($survey, $primary) {
    my @up       = grep { is_up($_) } $survey->{servers}->@*;
    my @replicas = followers($survey, $primary->{id});
    my @filters  = uniq map { $_->{channel}{filters} } grep { !$_->{no_master} } @replicas;
    my @logged   = uniq map { $_->{binlog_filters} } grep   { $_->{log_bin} && !$_->{no_master} } @up;
    return (
          uniq(map { $_->{server_id} } @up) < @up
        ? _finding(error => 'same_server_id', undef, 'two servers share a server_id', 'Give each its own.')
        : (),
        uniq(map { $_->{flavor} } @up) > 1 ? _finding(
            error => 'mixed_families',
            undef, 'MariaDB and MySQL are mixed, and cannot stand in for each other',
            'Set no_master=1 on the odd ones, and move them by hand.'
        ) : (),
        $survey->{settings}{check_repl_filter} && (@filters > 1 || @logged > 1) ? _finding(
            error => 'filters_differ',
            undef, 'the servers that may be promoted have different replication or binlog filters',
            'Make them equal, set no_master=1 on the filtered ones, or set check_repl_filter=0.'
        ) : (),
        @replicas && !$primary->{local} && !(any { !$_->{local} } @replicas) ? _finding(
            warning => 'no_witness',
            undef, q{every replica shares the manager's host, so a silent primary is never failed over},
            'Run the manager on a host of its own.'
        ) : (),
        _surroundings($survey, $primary),
    );
}

sub _surroundings ($survey, $primary) {
    return (
        map({ _finding(
                    warning => 'binlog_server',
                    undef, "[$_->{section}] does not have the primary's current binlog ($_->{problem})",
                    'Point it at the primary, and check its master_binlog_dir.'
        ) } grep { $_->{problem} } ($survey->{binlog_servers} // [])->@*),
        ($survey->{nontransactional} // [])->@* ? _finding(
            warning => 'nontransactional',
            $primary, 'a half-received statement on a table such as '
                . $survey->{nontransactional}[0]
                . ' cannot be rolled back, and would be applied twice', 'Use InnoDB.'
        ) : (),
        ($primary->{other_channels} // [])->@* ? _finding(
            warning => 'primary_has_source',
            $primary, 'it replicates from outside the cluster, and that channel does not move to a new primary',
            'Set it up again after a failover or switch.'
        ) : (),
        $survey->{lacks_password} ? _finding(
            warning => 'no_repl_password',
            undef, 'the replication password cannot be read, so a switch or a rejoin would be refused',
            'Set repl_password.'
        ) : (),
        map {
            _finding(
                error => 'hook_missing',
                undef, "$_->{name} names $_->{program}, which is not an executable file",
                'Correct the path, or make it executable.'
            )
        } ($survey->{missing_hooks} // [])->@*,
    );
}

1;
