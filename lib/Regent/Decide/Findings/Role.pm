package Regent::Decide::Findings::Role;

use v5.26;
use warnings;
use experimental 'signatures';

# What `regent check` finds about a server as the primary, or as a replica.

use Exporter 'import';
use Regent::Decide::Findings::Finding 'finding';
use Regent::Decide::SemiSync 'never_falls_back';
use Regent::Decide::Switch 'blocker_text';
use Regent::Decide::Topology qw(errant_transactions is_up source_of);
use Regent::Decide::Trouble 'way_to_start';

our @EXPORT_OK = qw(about_primary about_replica);

sub about_primary ($survey, $row) {
    my $semisync = $row->{semisync};
    return (
        $row->{read_only} ? finding(
            error => 'primary_read_only',
            $row, 'the primary is read-only', 'Set read_only=0 if it is meant to take writes.'
        ) : (),
        $semisync->{enabled} && $semisync->{clients} < $semisync->{acks} ? finding(
            error => 'too_few_ackers',
            $row, "$semisync->{clients} of the $semisync->{acks} semi-sync replicas that it needs are attached",
            'Enable semi-sync on the replicas, and restart their receivers.'
        ) : (),
        $semisync->{strangers} ? finding(
            warning => 'unknown_acker',
            $row, "$semisync->{strangers} of its semi-sync replicas are not in the config, so semi-sync proves nothing",
            'Add them to the config, or turn semi-sync off on them.'
        ) : (),
        $semisync->{enabled} && !never_falls_back($semisync) ? finding(
            warning => 'semisync_falls_back',
            $row, 'semi-sync can fall back to asynchronous, so it proves nothing',
            'Set its timeout to 86400000 ms or more, and wait_no_slave (wait_no_replica) to ON.'
        ) : (),
        $semisync->{enabled} && $semisync->{wait_point} ne 'AFTER_SYNC' ? finding(
            warning => 'semisync_after_commit',
            $row, 'other sessions see a commit before it is acknowledged, so semi-sync is no fence',
            'Set its wait_point to AFTER_SYNC.'
        ) : (),
        map {
            finding(
                note => 'switch_blocker',
                $row, 'a switch would wait for ' . blocker_text($_), 'Let it end, or switch with --kill-blockers.'
            )
        } ($survey->{blockers} // [])->@*,
    );
}

sub about_replica ($survey, $row, $primary) {
    my $channel = $row->{channel} // return finding(
        error => 'not_replicating',
        $row, 'it does not replicate from this cluster', "Run 'regent rejoin $row->{id}'."
    );
    my $errant  = errant_transactions($survey, $row, $primary);
    my ($error) = grep { defined } @$channel{qw(applier_error receiver_error)};
    my $stopped = $channel->{applier} ne 'running' || $channel->{receiver} ne 'running';
    return (
        $stopped && is_up($primary)
        ? finding(
            error => 'replication_stopped',
            $row, 'its replication is not running' . ($error ? " (error $error->{code}: $error->{text})" : ''),
            join('; ', 'Mend the cause', way_to_start($row, $primary)) . '.'
            )
        : (),
        source_of($row) ne $primary->{id} && !$row->{multi_tier_slave}
        ? finding(
            warning => 'second_tier',
            $row, 'it replicates from ' . source_of($row) . ', so it is never promoted',
            "Run 'regent rejoin $row->{id}', or set multi_tier_slave=1 if that is intended."
            )
        : (),
        $errant->is_empty ? () : finding(
            warning => 'errant',
            $row, 'it has transactions that the primary lacks: ' . $errant->text, q{Run 'regent repair --errant'.}
        ),
        !$row->{read_only} && $row->{no_master}
        ? finding(warning => 'replica_writable', $row, 'it is a writable replica', 'Set read_only=1.')
        : (),
        $row->{skips_errors}
        ? finding(
            warning => 'skips_errors',
            $row, 'it skips errors, so it may lack transactions that it counts as applied',
            'Remove slave_skip_errors (replica_skip_errors), and compare its data.'
            )
        : (),
        $row->{offline}
        ? finding(
            warning => 'offline_mode',
            $row, 'it has offline_mode=ON, which a promotion would turn off', 'Turn it off, or set no_master=1.'
            )
        : (),
        $row->{log_bin} || $row->{no_master} ? () : finding(
            warning => 'no_binlog',
            $row, 'its binary log is off, so it cannot be promoted', 'Turn log_bin on, or set no_master=1.'
        ),
        $row->{relay_log_purge} && !($channel->{by_gtid} && $row->{log_updates})
        ? finding(
            warning => 'relay_log_purge',
            $row, q{it purges its relay logs, so a lagging replica may be left behind if the primary's host is lost},
            q{Set relay_log_purge=0, and run 'regent-node purge-relay-logs' from cron.}
            )
        : (),
        map({ finding(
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
        $row->{lacks_account} ? finding(
            error => 'no_repl_account',
            $row, "$row->{lacks_account} lacks REPLICATION SLAVE here, so nobody could follow it",
            "Run there, with sql_log_bin=0: CREATE USER IF NOT EXISTS $account IDENTIFIED BY 'PASSWORD';"
                . " GRANT REPLICATION SLAVE ON *.* TO $account"
            )
        : (),
        $row->{flavor} eq 'mysql'
            && $row->{release} >= 80_000
            && !(grep { $channel->{options}{$_} } qw(SSL GET_PUBLIC_KEY PUBLIC_KEY_PATH)) ? finding(
            note => 'cold_login',
            $row, 'with caching_sha2_password, Regent would have to let it ask a new primary for its public key',
            'If that plugin is used, set SOURCE_SSL=1 or GET_SOURCE_PUBLIC_KEY=1.'
            )
        : (),
        source_of($row) ne $primary->{id} && !$channel->{by_gtid} ? finding(
            warning => 'second_tier_by_position',
            $row, 'without GTIDs it cannot be moved if ' . source_of($row) . ' dies', 'Let it replicate by GTID.'
            )
        : (),
        ($primary->{semisync} // {})->{enabled} && !$row->{semisync}{available} && !$row->{no_master} ? finding(
            warning => 'no_semisync_plugin',
            $row, 'as the primary it could not use semi-sync', 'Install the semi-sync source plugin.'
            )
        : (),
    );
}

1;
