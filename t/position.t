#!/usr/bin/perl
use v5.26;
use warnings;
use experimental 'signatures';

use Test::More;
use Regent::Position 'gtids';
use Regent::Position::File qw(compare_positions furthest next_file position);
use Regent::Config::Time 'parse_time';
use POSIX qw(strftime tzset);

subtest 'file positions' => sub {
    is compare_positions(position('b.999999', 900),  position('b.1000000', 4)),   -1, 'suffixes compare as numbers';
    is compare_positions(position('b.000001', 1000), position('b.000001',  999)), 1,  'so do offsets';
    is_deeply [map { next_file($_) } qw(a.1.000009 b.999999)], [qw(a.1.000010 b.1000000)], 'the next file';
    is_deeply furthest(undef, position('b.1', 4), undef),      position('b.1', 4), 'an unknown position comes first';
};

subtest 'MySQL sets agree with plain sets of numbers' => sub {
    srand 1;
    my @origins = ('a' x 36, 'b' x 36, 'b' x 36 . ':tag');
    my $random  = sub {
        +{
            map {
                my $origin = $_;
                map { rand() < 0.6 ? ("$origin:$_" => 1) : () } 1 .. rand 12
            } @origins
        };
    };
    my $set = sub (@members) { gtids({ flavor => 'mysql' }, @members) };
    my @wrong;
    for (1 .. 500) {
        my ($one, $other) = ($random->(), $random->());
        my ($x, $y) = map { $set->(keys %$_) } $one, $other;
        my @rest = grep { !$other->{$_} } keys %$one;
        push @wrong, $x->text . ' and ' . $y->text
            if $x->minus($y)->text ne $set->(@rest)->text
            || !$y->contains($x) != !!@rest
            || $set->($x->text)->text ne $x->text;
    }
    is_deeply \@wrong, [], 'minus, contains, and text that parses back';
    is $set->(uc('a' x 36) . ":1-3:5:tag:2,\n" . 'a' x 36 . ':4')->text, 'a' x 36 . ':1-5,' . 'a' x 36 . ':tag:2',
        'as a server prints it';
    like eval { $set->('nonsense'); 'taken' } // "$@", qr/nonsense/, 'nonsense is refused, by name';
};

subtest 'MariaDB lists' => sub {
    my $list = sub ($text) { gtids({ flavor => 'mariadb' }, $text) };
    is $list->('0-1-5,0-2-9,1-1-3,0-1-4')->latest->text, '0-2-9,1-1-3', 'the last of each domain';
    is $list->('0-1-5,0-2-6')->minus($list->('0-1-9'))->text, '0-2-6',
        q{a later number from another server does not cover it};
    is $list->('0-1-5,0-2-6')->beyond($list->('0-3-5'))->text,        '0-2-6', 'beyond';
    is $list->('0-1-5,0-11-6')->written_by({ server_id => 1 })->text, '0-1-5', 'by server';
};

subtest 'times for --at' => sub {
    local $ENV{TZ} = 'CET-1CEST,M3.5.0,M10.5.0/3';
    tzset;
    my $now = 1_806_141_600;    # 2027-03-27 11:00 CET, the day before the clocks go forward
    my $at  = sub ($text) {
        eval { strftime '%F %T %Z', localtime parse_time($text, $now) } // "$@";
    };
    is $at->('12:30'),           '2027-03-27 12:30:00 CET',  'later today';
    is $at->('03:00'),           '2027-03-28 03:00:00 CEST', 'tomorrow, across the change';
    is $at->('+20m'),            '2027-03-27 11:20:00 CET',  'relative';
    is $at->('2027-06-01 3:00'), '2027-06-01 03:00:00 CEST', 'with a date';
    like $at->('02:30'),            qr/no such local time/, 'a skipped time';
    like $at->('2027-10-31 02:30'), qr/comes twice/,        'a repeated time';
    like $at->('2027-04-31 01:00'), qr/no such local time/, 'a date that does not exist';
    like $at->('2026-01-01 01:00'), qr/in the past/,        'the past';
    like $at->($_),                 qr/--at takes/,         "'$_' is ambiguous" for '+20', '01/02/2027 03:00';
};

done_testing;
