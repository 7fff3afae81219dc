package Regent::Command::Status;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

use parent 'Regent::Command';

use Regent::Async qw(value_within);
use Regent::Cluster;
use Regent::Decide::Status 'status_of';
use Regent::Json 'boolean';
use Regent::Report 'table';
use Regent::Schedule 'time_text';
use Regent::Service::Control;

sub flags ($self) { return 'json' }

sub run ($self) {
    my $status = $self->status($self->config)->get;
    $self->print_result($status, _lines($status));
    return $status->{ok} ? 0 : 1;
}

async sub status ($self, $config) {
    my $monitor = Regent::Service::Control->reach($config->state_directory);
    my $status  = $monitor && await value_within(4, $monitor->ask({ action => 'status' }));
    return $status if $status;

    my $cluster = Regent::Cluster->new(config => $config);
    await $cluster->memory->load;
    $status = status_of(await $cluster->snapshot(patience => 3));
    my $journal = await $cluster->store->get('journal');
    unshift $status->{blockers}->@*,
        {
        code => 'unfinished',
        text => "the $journal->{kind} $journal->{id} is unfinished; a monitor finishes or undoes it"
        }
        if $journal;
    $cluster->shut_down;
    return {
        %$status,
        cluster => $config->name,
        ok      => boolean(0),
        monitor => { state => $monitor ? 'not answering' : 'not running' }
    };
}

sub _lines ($status) {
    my ($monitor, $schedule) = @$status{qw(monitor schedule)};
    my @rows = map { [
        @$_{qw(id role state)},
        $_->{position} // '-',
        defined $_->{lag} ? "$_->{lag} s" : '-',
        $_->{semisync} // '-',
        join ', ', $_->{notes}->@*
    ] } $status->{servers}->@*;
    return (
        table([qw(Server Role State Position Lag Semi-sync Notes)], @rows),
        '',
        "Monitor:   $monitor->{state}"
            . ($monitor->{step}  ? ", step $monitor->{step}" : '')
            . ($monitor->{pid}   ? " (pid $monitor->{pid})"  : '')
            . ($monitor->{guard} ? ', guard armed'           : ''),
        $monitor->{diagnosis} ? "Primary:   $monitor->{diagnosis}{name}: $monitor->{diagnosis}{reason}" : (),
        $status->{blockers}->@*
        ? ()
        : "Failover:  would promote $status->{candidate}" . ($monitor->{pid} ? '' : ', if a monitor were running'),
        map({ "Blocked:   $_->{text}" } $status->{blockers}->@*),
        map({ "Blocked if the primary's host is lost: $_->{text}" } $status->{host_loss_blockers}->@*),
        $schedule
        ? 'Scheduled: a switch' . ($schedule->{to} ? " to $schedule->{to}" : '') . ' at ' . time_text($schedule->{at})
        : (),
    );
}

1;

__END__

=head1 NAME

regent status - show each server, the monitor, and whether a failover could happen now

=head1 SYNOPSIS

  regent status --conf FILE [--global-conf FILE] [--json]

=head1 DESCRIPTION

Prints a row for each server, then the monitor's state, anything that would block a failover, and a scheduled switch.
Run it as the monitor's user, on the monitor's host.

=head1 EXIT CODES

0 a monitor is watching a healthy primary and could fail over now, 1 otherwise, 2 bad usage or config.

=cut
