package Regent::Decide::Silences;

use v5.26;
use warnings;
use experimental 'signatures';

# What the primary's silences that ended well say about the timeouts.

use Exporter 'import';
use List::Util qw(max min);
use POSIX      qw(ceil strftime);
use Regent::Decide::Findings::Finding 'finding';

our @EXPORT_OK = 'about_silences';

use constant { MARGIN => 2, SHORTEST_ADVISED => 0.5, DAYS_TO_TRUST => 7, DAY => 86_400 };

# Gives findings, for `regent check`.
sub about_silences ($settings, $memory) {
    my @days  = values(($memory->{silences} // {})->%*) or return;
    my $first = strftime '%Y-%m-%d', gmtime DAY * min keys $memory->{silences}->%*;
    my ($host, $server) = map { _longest($_, @days) } qw(host server);
    my $advised = max SHORTEST_ADVISED, ceil(10 * MARGIN * $host) / 10;
    my $record =
        sprintf
        'while it was watched, since %s, the primary was silent for at most %s s, and its whole host for at most %s s',
        $first, $server, $host;
    my $set = $settings->{host_timeout};
    return _finding(warning => "$record, which is close to host_timeout", "Set host_timeout=$advised, or leave it out.")
        if $set && $set < MARGIN * $host;
    return _finding(note => $record, '') if $advised >= ($set // $settings->{failure_timeout});
    my $caution = @days < DAYS_TO_TRUST ? ' A week on record is a better guide.' : '';
    return _finding(note => $record, "host_timeout=$advised would act on a power cut sooner.$caution");
}

sub _longest ($kind, @days) {
    return max map { $_->{$kind} } @days;
}

sub _finding ($severity, $text, $remedy) {
    return finding($severity, 'host_timeout', undef, $text, $remedy);
}

1;
