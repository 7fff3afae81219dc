package Regent::Web::Metrics;

use v5.26;
use warnings;
use experimental 'signatures';

# The fleet's statuses in Prometheus's text format.

use Exporter 'import';
use List::Util 'pairmap';
use Regent::Util::Printable 'printable';

our @EXPORT_OK = qw(metrics);

# Each gives, for one cluster, pairs of further labels and a value.
my @METRICS = (
    [
        cluster_ok => 'A monitor watches a healthy primary and could fail over now.',
        sub ($status) { [] => $status->{ok} }
    ],
    [primary_healthy => 'The primary answers and is writable.', sub ($status) { [] => $status->{primary_healthy} }],
    [
        monitor_state => q{The state of this manager's watcher.},
        sub ($status) { [state => $status->{monitor}{state}] => 1 }
    ],
    [
        failover_blocked => 'A reason why a failover would be refused.',
        sub ($status) {
            map { [reason => $_->{code}] => 1 } $status->{blockers}->@*;
        }
    ],
    [
        file_damaged => 'A stored file that cannot be used, or that was damaged and has been set aside.',
        sub ($status) {
            map { [file => $_->{file}] => 1 } grep { $_->{file} } $status->{blockers}->@*,
                ($status->{warnings} // [])->@*;
        }
    ],
    [
        log_lines_dropped => 'Lines that this watcher dropped because its log was not read.',
        sub ($status) { [] => $status->{monitor}{dropped_log_lines} }
    ],
    [
        hold => 'A pause, cooldown, drain or roll is in force.',
        sub ($status) {
            my %kinds = map { $_->{kind} => 1 } $status->{holds}->@*;
            map { [kind => $_] => $kinds{$_} // 0 } qw(pause cooldown drain roll);
        }
    ],
    [
        guarantee => 'The safeguard is in force.',
        sub ($status) {
            map { [name => $_] => $status->{guarantees} && exists $status->{guarantees}{$_} }
                qw(rescue semisync fence guard);
        }
    ],
    [
        alert => 'An alert that has been sent, and not cleared.',
        sub ($status) {
            map { [$_->%{qw(key event severity)}] => 1 } ($status->{alerts} // [])->@*;
        }
    ],
    [
        operation_step_seconds => 'How long the running operation has been at its step.',
        sub ($status) {
            map { [$_->%{qw(kind step)}] => $_->{seconds} } $status->{monitor}{operation} // ();
        }
    ],
    [
        proxy_ok => 'The proxy answers, and sends writes to the primary alone.',
        sub ($status) {
            map { [proxy => $_->{address}] => $_->{state} eq 'ok' } ($status->{proxies} // [])->@*;
        }
    ],
    [promotion_number => 'Rises with each operation.', sub ($status) { [] => $status->{promotion} }],
    [
        last_failover_timestamp_seconds => 'When the last automatic failover opened its primary.',
        sub ($status) { [] => $status->{last_failover} }
    ],
    [
        server_up => 'The server answers.',
        _per_server(sub ($row) {
            $row->{state} !~ /\A(?:down|error)\z/;
        })
    ],
    [
        server_drained => 'The server is drained.',
        _per_server(sub ($row) {
            $row->{drained};
        })
    ],
    [
        server_primary => 'The server is the primary.',
        _per_server(sub ($row) {
            $row->{role} eq 'primary';
        })
    ],
    [
        server_replicating => 'Both replication threads run.',
        _per_server(sub ($row) {
            $row->{role} eq 'replica' ? $row->{state} eq 'replicating' : undef;
        })
    ],
    [
        server_lag_seconds => 'How far the replica is behind.',
        _per_server(sub ($row) {
            $row->{lag};
        })
    ],
);

sub metrics ($statuses) {
    return join '', map { _family($statuses, @$_) } @METRICS;
}

sub _per_server ($value) {
    return sub ($status) {
        map { [server => $_->{id}] => scalar $value->($_) } $status->{servers}->@*;
    };
}

sub _family ($statuses, $name, $help, $samples) {
    my $lines = sub ($status) {
        pairmap {
            defined $b
                ? "regent_$name\{" . _labels(cluster => $status->{cluster}, @$a) . '} ' . (0 + ($b || 0)) . "\n"
                : ()
        }
        $samples->($status);
    };
    return "# HELP regent_$name $help\n# TYPE regent_$name gauge\n", map { $lines->($_) } @$statuses;
}

sub _labels (@pairs) {
    return join ',', pairmap { qq{$a="} . printable($b) =~ s/(["\\])/\\$1/gr . '"' } @pairs;
}

1;
