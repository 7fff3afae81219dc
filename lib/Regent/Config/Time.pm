package Regent::Config::Time;

use v5.26;
use warnings;
use experimental 'signatures';

# Times as they are typed on a command line.

use Exporter 'import';
use List::Util 'uniq';
use POSIX qw(mktime strftime);
use Regent::Config::Parameters 'seconds_in';
use Regent::Util::Error 'fail';

our @EXPORT_OK = qw(duration parse_time time_text);

use constant FURTHEST => 366 * 86_400;

sub time_text ($time) { return strftime '%Y-%m-%d %H:%M:%S %Z (UTC%z)', localtime $time }

sub duration ($flag, $text) {
    return defined $text
        ? seconds_in($text) // fail(usage => "$flag takes a time such as 30s, 20m or 2h, not '$text'")
        : undef;
}

sub parse_time ($text, $now) {
    my $time = $text =~ /\A\s*\+\s*(\S.*?[a-z])\s*\z/i ? $now + duration('--at', "$1") : _local_time($text, $now);
    fail(usage => "--at $text is in the past")               if $time < $now;
    fail(usage => "--at $text is more than a year from now") if $time > $now + FURTHEST;
    return $time;
}

sub _local_time ($text, $now) {
    my ($year, $month, $day, @clock) = $text =~ /\A\s*(?:(\d{4})-(\d\d?)-(\d\d?)[ T]+)?(\d\d?):(\d\d)(?::(\d\d))?\s*\z/a
        or fail(usage => "--at takes 03:00, '2027-01-10 03:00' or +20m, not '$text'");
    @clock = reverse map { 0 + ($_ // 0) } @clock;
    my @today = (localtime $now)[3 .. 5];
    my @date =
          $year                         ? (0 + $day, $month - 1, $year - 1900)
        : mktime(@clock, @today) > $now ? @today
        :                                 (localtime mktime(0, 0, 12, $today[0] + 1, @today[1, 2]))[3 .. 5];

    # A change of the clocks skips some local times and repeats others.
    my @times = uniq grep { defined && "@{[ (localtime $_)[0 .. 5] ]}" eq "@clock @date" }
        map { mktime(@clock, @date, 0, 0, $_) } 0, 1;
    fail(usage => "--at $text: there is no such local time") if !@times;
    fail(usage => "--at $text comes twice, as the clocks go back. Give another time, or one such as +20m")
        if @times > 1;
    return $times[0];
}

1;
