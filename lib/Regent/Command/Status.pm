package Regent::Command::Status;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

use parent 'Regent::Command';

use Future::Utils 'fmap_scalar';
use Regent::Cluster;
use Regent::Config;
use Regent::Config::Time 'time_text';
use Regent::Decide::Status    qw(status_of unknown_status);
use Regent::Decide::Summary   qw(trouble_first with_summary);
use Regent::Operation::Report qw(standing_text table with_entry);
use Regent::Service::Control;
use Regent::Service::Proxies qw(look_at_proxies with_proxies);
use Regent::Service::Storage qw(journal_blockers load_memory_if_whole storage_blockers storage_warnings);
use Regent::Util::Async 'value_within';
use Regent::Util::Error qw(error_text fail);
use Regent::Util::Json 'boolean';

sub flags ($self) { return qw(json conf-dir=s@) }

sub run ($self) {
    return $self->_fleet if $self->is_fleet;
    $self->single_conf;
    my $config = eval { $self->config }
        // fail(usage => error_text($@) =~ s/\.?\z/./r . ' A monitor that is running keeps the settings that it has');
    my $status = $self->status($config)->get;
    $self->print_result($status, _lines($status));
    return $status->{ok} ? 0 : 1;
}

sub _fleet ($self) {
    my @files = $self->config_files or fail(usage => 'there is no *.cnf file in that directory');
    my $one   = sub ($file) {
        $self->loading_config($file)->then(sub ($config) {
            $self->status($config);
        })->else(
            sub ($error, @) {
                Future->done(unknown_status(Regent::Config::name_of($file), 'misconfigured', error_text($error)));
            }
        );
    };
    my @fleet = trouble_first((fmap_scalar { $one->($_) } foreach => \@files, concurrent => 20)->get);
    my @rows  = map {
        [$_->{cluster}, $_->{ok} ? 'ok' : 'TROUBLE', $_->{primary} // '-', $_->{monitor}{state}, $_->{trouble} // '']
    } @fleet;
    $self->print_result({ clusters => \@fleet }, table([qw(Cluster State Primary Monitor Notes)], @rows));
    return (grep { !$_->{ok} } @fleet) ? 1 : 0;
}

async sub status ($self, $config) {
    my $monitor = Regent::Service::Control->reach($config->state_directory);
    my $status  = $monitor && await value_within(8, $monitor->ask({ action => 'status' }));
    return with_summary({ holds => [], %$status }) if $status;    # the monitor may be of an earlier release

    my $cluster = Regent::Cluster->new(config => $config);
    await load_memory_if_whole($cluster);
    my $snapshot = await $cluster->snapshot(patience => 3);
    $status = with_proxies(status_of($snapshot), await look_at_proxies($cluster, $snapshot));
    unshift $status->{blockers}->@*, await journal_blockers($cluster->store);
    unshift $status->{blockers}->@*, await storage_blockers($cluster->store);
    $status->{warnings} = [($status->{warnings} // [])->@*, storage_warnings($cluster->store)];
    $cluster->shut_down;
    return with_summary({
        %$status,
        cluster => $config->name,
        ok      => boolean(0),
        monitor => { state => $monitor ? 'not answering' : 'not running' }
    });
}

sub _lines ($status) {
    my ($monitor, $schedule, $summary) = @$status{qw(monitor schedule summary)};
    my @rows = map { [
        @$_{qw(id role state)},
        $_->{position} // '-',
        defined $_->{lag} ? "$_->{lag} s" : '-',
        $_->{semisync_text} // $_->{semisync} // '-',
        join ', ', $_->{notes}->@*
    ] } $status->{servers}->@*;
    return (
        "State:     $status->{cluster}: $summary->{state}",
        "Reason:    $summary->{reason}",
        $summary->{next}    ? "Next:      $summary->{next}"    : (),
        $summary->{runbook} ? "Runbook:   $summary->{runbook}" : (),
        '',
        table([qw(Server Role State Position Lag Semi-sync Notes)], @rows),
        '',
        "Monitor:   $monitor->{state}"
            . ($monitor->{step}   ? ", step $monitor->{step}"         : '')
            . ($monitor->{pid}    ? " (pid $monitor->{pid})"          : '')
            . ($monitor->{guard}  ? ', guard armed'                   : '')
            . ($monitor->{leader} ? ", in charge: $monitor->{leader}" : ''),
        $monitor->{operation}
        ? 'Running:   ' . standing_text($monitor->{operation}) . " ($monitor->{operation}{seconds} s)"
        : (),
        $monitor->{diagnosis} ? "Primary:   $monitor->{diagnosis}{name}: $monitor->{diagnosis}{reason}" : (),
        $status->{blockers}->@* || $monitor->{diagnosis}
        ? ()
        : "Failover:  would promote $status->{candidate}" . ($monitor->{pid} ? '' : ', if a monitor were running'),
        map({ "Safeguard: $status->{guarantees}{$_}" } sort keys(($status->{guarantees} // {})->%*)),
        map({ "Proxy:     $_->{kind} at $_->{address}: $_->{state}" } ($status->{proxies} // [])->@*),
        map({ 'Blocked:   ' . with_entry($_) } $status->{blockers}->@*),
        map({ "Blocked if the primary's host is lost: " . with_entry($_) } $status->{host_loss_blockers}->@*),
        map({ _hold_line($_) } $status->{holds}->@*),
        $status->{loss}
        ? "Lost:      writes, in the failover $status->{loss}{operation}. 'regent resume' acknowledges that"
        : (),
        map({ "Warning:   $_->{text}" } ($status->{warnings} // [])->@*),
        $schedule
        ? 'Scheduled: a switch'
            . ($schedule->{to} ? " to $schedule->{to}" : '') . ' at '
            . time_text($schedule->{at})
            . ($schedule->{by}     ? ", by $schedule->{by}"  : '')
            . ($schedule->{reason} ? ": $schedule->{reason}" : '')
        : (),
    );
}

sub _hold_line ($hold) {
    my @facts = (
        $hold->{server} // (),
        $hold->{by}    ? "by $hold->{by}"                     : (),
        $hold->{since} ? 'since ' . time_text($hold->{since}) : (),
        $hold->{until} ? 'until ' . time_text($hold->{until}) : (),
    );
    my $text = join ': ', grep { length } join(', ', @facts), $hold->{reason};
    return sprintf q{%-10s %s'%s' ends it}, ucfirst "$hold->{kind}:", $text && "$text. ", $hold->{lift};
}

1;

__END__

=head1 NAME

regent status - show each server, the monitor, and whether a failover could happen now

=head1 SYNOPSIS

  regent status [--conf FILE] [--global-conf FILE] [--json]
  regent status --conf-dir DIR [--json]

=head1 DESCRIPTION

Prints the cluster's state, the reason for it, and the command to type next. Then come a row for each server, what a
running operation waits for, the safeguards in force, anything that would block or spoil a failover, each pause,
cooldown and drain with the command that ends it, and a scheduled switch.

With C<--conf-dir>, or several C<--conf>, it prints a row for each cluster, trouble first.
Run it as the monitor's user, on the monitor's host.

=head1 EXIT CODES

0 a monitor is watching a healthy primary and a failover now would be whole,
1 otherwise, 2 bad usage or config.

=cut
